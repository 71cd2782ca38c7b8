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

/// The most builds that may run on this host and that may wait, and the limits on each.
struct PoolCapacity {
  std::size_t workers = 1;
  std::size_t queue = 1;
  BuildLimits limits;
};

/// One client's request for a build's product. Equal requests share one build.
struct PoolRequest {
  BuildOwner owner;
  BuildPriority priority = BuildPriority::kNormal;
  /// The session and the ticket together identify the request, for cancelling it. A request with no
  /// session comes from the pool that this host has joined, and its ticket is the assignment's id.
  std::optional<rpc::SessionId> session;
  std::uint64_t ticket = 0;
  /// The cache namespace for the product. If it is empty, the build is neither cached nor sent to
  /// another host. That is so for a joined pool's builds, and for precompiling.
  std::string space;
  /// The limits of the joined pool, for one of its builds. They apply as well as this host's own.
  std::optional<BuildLimits> limits;
  Deadline deadline = Deadline::never();
  /// The id under which the build appears in traces.
  rpc::RequestId id{};
  /// Called once, on the event loop's thread. `CompileError` means that the build itself is at
  /// fault. After any other error, the client may build for itself.
  std::function<void(const Result<PoolResult>&)> answer;
};

/// Tracks the builds that are waiting or running, and the requests that wait for each. Requests
/// with the same namespace and cache key share a build, which is dropped or killed when the last of
/// them leaves. A build whose compiler is killed, or whose remote host fails, is tried up to three
/// times.
///
/// Each running build has a thread of its own, so an idle pool has none. Only the event loop's
/// thread may use the scheduler.
class Scheduler {
 public:
  /// Compiles a build, here or on another host. It runs on the build's thread, and its errors mean
  /// what those of `interpret_run` do.
  using CompileFunction = std::function<Result<Product>(
      const std::shared_ptr<const ReadyBuild>&, const BuildLimits&, const std::stop_token&)>;
  using Filter = std::function<bool(const ToolchainName&)>;

  /// All the arguments must outlive the scheduler.
  Scheduler(EventLoop& loop, Worker& worker, const Clock& clock, host::Metrics& metrics);

  void resize(const PoolCapacity& capacity);
  /// Queues a build for the request, or adds the request to an equal build. The request is answered
  /// with `Overloaded` if the queue is full or the scheduler is closed.
  void submit(PoolRequest request, std::shared_ptr<const ReadyBuild> ready);
  /// Removes the requests for which `leaves` is true, and answers them with `why`.
  void withdraw(const std::function<bool(const PoolRequest&)>& leaves, const Error& why);
  /// Answers every request, now and from now on, with `Overloaded`, so that clients build for
  /// themselves. Calls `done` once no compiler is running.
  void close(std::function<void()> done);

  /// Sets a function to call whenever a build may have been queued or a worker may have become
  /// free.
  void observe(std::function<void()> changed) { changed_ = std::move(changed); }
  /// Returns the toolchain of a waiting build that may run on another host and that `fits` accepts,
  /// or null. The pointer is valid until the scheduler next changes.
  const ToolchainName* find_for_remote(const Filter& fits) const;
  /// Starts the next such build with `build`, which takes none of this host's workers.
  void start_remotely(const Filter& fits, CompileFunction build);

  bool busy() const { return !builds_by_id_.empty(); }
  bool has_free_worker() const { return !closed_ && running_here_ < capacity_.workers; }

 private:
  /// A request, with when it arrived and how many builds were waiting then.
  struct Waiter {
    PoolRequest request;
    Instant since;
    std::size_t queue_depth;
  };
  /// A build that is waiting or running. The first of its waiters is the oldest.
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
    /// True from `start` to `finish`, even if the system refused to start the build's thread.
    bool running = false;
    std::jthread thread{};

    std::pair<std::string, std::string> name() const { return {space, ready->cache_key.name}; }
  };

  // After `submit`, a build goes through these four in order.
  void dispatch();
  void start(BuildId id, CompileFunction build);
  void finish(BuildId id, Result<WorkerResult> outcome);
  void answer(const Entry& entry, const Result<WorkerResult>& outcome);

  // These two keep the queue's metrics.
  void enter_queue(Entry& entry);
  void leave_queue(const Entry& entry);

  EventLoop& loop_;
  Worker& worker_;
  const Clock& clock_;
  PoolCapacity capacity_;
  BuildQueue queue_;
  /// Finds a build by its namespace and cache key. A cancelled build is removed from here at once,
  /// so that no new request joins it while its compiler is being killed.
  std::map<std::pair<std::string, std::string>, BuildId> by_name_;
  std::uint64_t last_id_ = 0;
  std::size_t running_here_ = 0;
  bool closed_ = false;
  std::function<void()> on_idle_;
  std::function<void()> changed_ = [] {};

  SchedulerMetrics metrics_;

  /// Declared last, so that the builds' threads end before anything that they use is destroyed.
  std::map<BuildId, Entry> builds_by_id_;
};

}  // namespace stoker::compile
