#include "services/contracts/checkpoint/exit_status.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <vector>

namespace stoker::checkpoint {
namespace {

/// What one process does when it exits. It is never destroyed, since exit handlers use it.
struct ExitPlan {
  const pid_t process = ::getpid();
  std::mutex mutex;
  std::vector<std::function<void()>> tasks;
  std::optional<Pipe> success;
  std::atomic<bool> has_failed = false;
};

void finalize_exit_status(int full_status, void* argument) {
  const int status = full_status & 0xff;  // The parent sees no more of it.
  ExitPlan& plan = *static_cast<ExitPlan*>(argument);
  if (plan.process != ::getpid()) {
    return;
  }
  std::unique_lock lock(plan.mutex);
  const auto tasks = std::exchange(plan.tasks, {});
  lock.unlock();
  for (const auto& task : tasks) {
    task();
  }
  if (status == 0 && plan.has_failed) {
    (void)std::fflush(nullptr);
    ::_exit(1);
  }
  lock.lock();
  if (status == 0 && plan.success) {
    (void)write_all(plan.success->write.get(), bytes_of("0"));
  }
}

ExitPlan& exit_plan() {
  static std::atomic<ExitPlan*> current = nullptr;
  if (ExitPlan* known = current; known == nullptr || known->process != ::getpid()) {
    if (auto* const fresh = new ExitPlan; current.compare_exchange_strong(known, fresh)) {
      ::on_exit(finalize_exit_status, fresh);
    }
  }
  return *current;
}

}  // namespace

void fail_at_exit() {
  ExitPlan& plan = exit_plan();
  // The caller may be a destructor that runs after the exit handler, so register the handler again.
  if (!plan.has_failed.exchange(true)) {
    ::on_exit(finalize_exit_status, &plan);
  }
}

void run_at_exit(std::function<void()> task) {
  ExitPlan& plan = exit_plan();
  const std::scoped_lock lock(plan.mutex);
  plan.tasks.push_back(std::move(task));
}

Result<Fd> success_pipe() {
  ExitPlan& plan = exit_plan();
  const std::scoped_lock lock(plan.mutex);
  if (!plan.success) {
    STOKER_ASSIGN(plan.success, make_pipe());
  }
  return duplicate(plan.success->read.get());
}

}  // namespace stoker::checkpoint
