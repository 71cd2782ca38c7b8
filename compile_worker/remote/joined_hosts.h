#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "compile_worker/queue/build_preparer.h"
#include "compile_worker/queue/scheduler.h"
#include "services/rpc/server.h"
#include "services/schema/compile.capnp.h"

namespace stoker::compile {

/// Lends waiting builds to the hosts that have joined this pool. A host gets only builds whose
/// toolchain it has, and loses those that it stops renewing.
class JoinedHosts {
 public:
  explicit JoinedHosts(host::Metrics& metrics);

  void serve(rpc::Server& server, Scheduler& scheduler, BuildPreparer& preparer);
  /// Gives each host that is asking a build that it can do. For the loop's thread.
  void assign_builds(Scheduler& scheduler);

 private:
  class FreeWorker;
  struct Assignment {
    rpc::SessionId host{};
    std::shared_ptr<const ReadyBuild> ready;
    Deadline expiry = Deadline::never();
    std::optional<Result<Product>> outcome{};
  };

  Status add_free_worker(const rpc::Call<schema::CompileBorrow>& call);
  /// Runs on the build's thread, from the loan to its end.
  Result<Product> build_remotely(const FreeWorker& worker,
                                 const std::shared_ptr<const ReadyBuild>& ready,
                                 const BuildLimits& limits, const std::stop_token& stop);
  Result<rpc::Call<schema::CompileFetch>::Reply> fetch(const rpc::Call<schema::CompileFetch>& call);
  void renew(const rpc::Call<schema::CompileRenew>& call);
  void deliver(const rpc::Call<schema::CompileDeliver>& call);
  void forget(const rpc::Peer& peer);
  /// Null unless the peer holds it. Needs the mutex.
  Assignment* find(std::uint64_t id, const rpc::Peer& peer);

  host::Gauge& joined_;
  host::Counter& assigned_;
  /// For each host, its unanswered offer or null. For the loop's thread.
  std::map<rpc::SessionId, std::shared_ptr<FreeWorker>> hosts_;

  std::mutex mutex_;
  std::condition_variable_any outcome_arrived_;
  std::map<std::uint64_t, Assignment> assignments_;
  /// Hosts that have lost a build, and must ask afresh before they get another.
  std::vector<rpc::SessionId> unresponsive_;
};

}  // namespace stoker::compile
