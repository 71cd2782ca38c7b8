#pragma once

#include <functional>
#include <map>
#include <optional>
#include <thread>
#include <vector>

#include "common/event_loop.h"
#include "compile_worker/queue/build_queue.h"
#include "compile_worker/queue/scheduler_metrics.h"
#include "compile_worker/queue/worker.h"
#include "services/rpc/call.h"

namespace stoker::compile {

struct PoolCapacity {
  std::size_t workers = 1;
  std::size_t queue = 1;
  BuildLimits limits;
};

std::size_t queue_depth = 0;
};

/// One party's wish for a build's product.
struct PoolRequest {
  BuildOwner owner;
  BuildPriority priority = BuildPriority::kNormal;
  /// Together these name it. No session stands for the pool that this one has joined.
  std::optional<rpc::SessionId> session;
  std::uint64_t ticket = 0;
  /// The cache namespace. Empty for a borrowed build, which is neither stored here nor lent on.
  std::string space;
  /// A borrowed build keeps to the lender's limits too.
  std::optional<BuildLimits> limits;
  Deadline deadline = Deadline::never();
  rpc::RequestId id{};
  /// Called once, on the loop's thread.
  std::function<void(const Result<PoolResult>&)> answer;
};

/// The builds that wait or run, and the requests that wait for them. Equal requests share a build,
/// which is dropped or killed when the last of them leaves. Each running build has a thread, so an
/// idle pool has none. Only the loop's thread may use it.
class Scheduler {
 public:
  /// Gets a build built, on the build's thread. Its errors are those of `interpret_run`.
  using CompileFunction = std::function<Result<Product>(
      const std::shared_ptr<const ReadyBuild>&, const BuildLimits&, const std::stop_token&)>;
  using Filter = std::function<bool(const ToolchainName&)>;

  Scheduler(EventLoop& loop, Worker& worker, const Clock& clock, host::Metrics& metrics);

  void resize(const PoolCapacity& capacity);
  /// Answers `Overloaded` if the queue is full.
  void submit(PoolRequest request, std::shared_ptr<const ReadyBuild> ready);
  /// Answers the requests that `leaves` picks with `why`.
  void withdraw(const std::function<bool(const PoolRequest&)>& leaves, const Error& why);
  /// Sends every request, now and from now on, back to its client, and calls `done` once no
  /// compiler runs.
  void close(std::function<void()> done);

  /// `changed` is called whenever builds may have come to wait, or a worker to be free.
  void observe(std::function<void()> changed) { changed_ = std::move(changed); }
  /// The toolchain of a waiting build that another host could build, or null.
  const ToolchainName* find_for_remote(const Filter& fits) const;
  /// Has `build` do the next such build. Should it fail, the build waits again.
  void start_remotely(const Filter& fits, CompileFunction build);

  bool busy() const { return !builds_by_id_.empty(); }
  bool has_free_worker() const { return !closed_ && running_here_ < capacity_.workers; }

 private:
  struct Waiter {
    PoolRequest request;
    Instant since;
    std::size_t queue_depth;
  };
  struct Entry {
    std::shared_ptr<const ReadyBuild> ready;
    std::string space;
    std::optional<BuildLimits> limits;
    std::vector<Waiter> waiters{};
    Instant queued{};
    Instant started{};
    int attempts = 0;
    bool may_run_remotely = false;
    bool is_remote = false;
    /// From `start` to `finish`, even if the system refused the build its thread.
    bool running = false;
    std::jthread thread{};

    std::pair<std::string, std::string> name() const { return {space, ready->cache_key.name}; }
  };

  void dispatch();
  void enter_queue(Entry& entry);
  void leave_queue(const Entry& entry);
  void start(BuildId id, CompileFunction build);
  void finish(BuildId id, Result<WorkerResult> outcome);
  void answer(const Entry& entry, const Result<WorkerResult>& outcome);

  EventLoop& loop_;
  Worker& worker_;
  const Clock& clock_;
  PoolCapacity capacity_;
  BuildQueue queue_;
  /// Only builds that someone still waits for.
  std::map<std::pair<std::string, std::string>, BuildId> by_name_;
  std::uint64_t last_id_ = 0;
  std::size_t running_here_ = 0;
  bool closed_ = false;
  std::function<void()> on_idle_;
  std::function<void()> changed_ = [] {};

  SchedulerMetrics metrics_;

  std::map<BuildId, Entry> builds_by_id_;
};

}  // namespace stoker::compile
