#include "common/parallel.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "common/catching.h"
#include "common/interrupt.h"
#include "common/resources.h"

namespace stoker {

Status run_parallel(size_t count, unsigned threads,
                    const std::function<Status(size_t, unsigned)>& task) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> interrupted = false;
  std::mutex mutex;
  size_t failed_index = count;
  Status outcome;
  const auto work = [&](unsigned thread) {
    for (size_t index = next++; index < count; index = next++) {
      if (Status status = catching([&] { return task(index, thread); }); !status) {
        next = count;
        const std::scoped_lock lock(mutex);
        interrupted = interrupted || status.error().code == Code::kCancelled;
        if (index < failed_index) {
          failed_index = index;
          outcome = std::move(status);
        }
      }
    }
  };

  std::atomic<bool> helpers_check_interrupts = false;
  std::condition_variable helper_ended;
  size_t ended = 0;
  const auto help = [&](unsigned thread) {
    const InterruptScope scope([&] {
      helpers_check_interrupts = true;
      return interrupted.load();
    });
    work(thread);
    const std::scoped_lock lock(mutex);
    ++ended;
    helper_ended.notify_one();
  };
  std::vector<std::jthread> helpers;
  for (unsigned thread = 1; thread < std::min<size_t>(threads, count); ++thread) {
    if (!catching([&] { helpers.emplace_back(help, thread); })) {
      break;  // No more threads can start, so those that did will share all the tasks.
    }
  }
  work(0);

  // Only the calling thread has the caller's `InterruptScope`, so it polls for the helpers. It does
  // so only once one of their tasks has checked for an interrupt, because polling may run the
  // program's signal handlers.
  std::unique_lock lock(mutex);
  while (!helper_ended.wait_for(lock, kInterruptPeriod, [&] { return ended == helpers.size(); })) {
    lock.unlock();
    if (helpers_check_interrupts && !interrupted && !check_interrupt()) {
      interrupted = true;
    }
    lock.lock();
  }
  return outcome;
}

unsigned threads_for(uint64_t bytes) {
  constexpr uint64_t kBytesPerThread = 4 << 20;
  constexpr uint64_t kEnoughToFillTheBus = 8;
  const uint64_t cpus = bytes < kBytesPerThread ? 1 : usable_cpus();
  return static_cast<unsigned>(
      std::min({1 + (bytes / kBytesPerThread), cpus, kEnoughToFillTheBus}));
}

}  // namespace stoker
