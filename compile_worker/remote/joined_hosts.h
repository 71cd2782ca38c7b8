#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "compile_worker/queue/build_preparer.h"
#include "compile_worker/queue/scheduler.h"
#include "services/rpc/server.h"
#include "services/schema/compile.capnp.h"

namespace stoker::compile {

/// The pool's side of `compile.join`: it gives waiting builds to the hosts that have joined it.
/// `JoinedPool` is the other side.
///
/// A host with a free worker sends `CompileBorrow`, which stays unanswered until there is a build
/// whose toolchain the host has. The answer is an assignment, which the schema calls a loan. The
/// host fetches the inputs, renews the assignment every second, and delivers the product. If it
/// stops renewing or disconnects, the build goes back in the queue.
///
/// The public functions are for the event loop's thread only.
class JoinedHosts {
 public:
  explicit JoinedHosts(host::Metrics& metrics);

  /// Registers the handlers for joined hosts. `scheduler` and `preparer` must last while they can
  /// run.
  void serve(rpc::Server& server, Scheduler& scheduler, BuildPreparer& preparer);
  /// Gives a waiting build to each host that has a free worker and the toolchain. Call it whenever
  /// builds may have been queued.
  void assign_builds(Scheduler& scheduler);

 private:
  class FreeWorker;
  /// A build that is running on another host.
  struct Assignment {
    rpc::SessionId host{};
    std::shared_ptr<const ReadyBuild> ready;
    Deadline expiry = Deadline::never();
    std::optional<Result<Product>> outcome{};
  };

  Status add_free_worker(const rpc::Call<schema::CompileBorrow>& call);
  /// Sends the build to the worker's host, and waits for the outcome. It runs on the build's own
  /// thread.
  Result<Product> build_remotely(const FreeWorker& worker,
                                 const std::shared_ptr<const ReadyBuild>& ready,
                                 const BuildLimits& limits, const std::stop_token& stop);
  Result<rpc::Call<schema::CompileFetch>::Reply> fetch(const rpc::Call<schema::CompileFetch>& call);
  void renew(const rpc::Call<schema::CompileRenew>& call);
  void deliver(const rpc::Call<schema::CompileDeliver>& call);
  void forget(const rpc::Peer& peer);
  /// Returns the assignment, or null unless `peer` holds it. The caller must hold `mutex_`.
  Assignment* find(std::uint64_t id, const rpc::Peer& peer);

  host::Gauge& joined_;
  host::Counter& assigned_;
  /// Each joined host, with its unanswered request for work, or null if it has none. Only the event
  /// loop's thread uses this.
  std::map<rpc::SessionId, std::shared_ptr<FreeWorker>> hosts_;

  /// Guards the members below, which the builds' threads share.
  std::mutex mutex_;
  std::condition_variable_any outcome_arrived_;
  std::map<std::uint64_t, Assignment> assignments_;
  /// Hosts that have just lost an assignment. Such a host may have hung after it asked for more
  /// work, so it must ask again before it gets any.
  std::vector<rpc::SessionId> unresponsive_;
};

}  // namespace stoker::compile
