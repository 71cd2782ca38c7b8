#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "compile_worker/queue/build_preparer.h"
#include "compile_worker/queue/scheduler.h"
#include "services/rpc/server.h"
#include "services/schema/compile.capnp.h"

namespace stoker::compile {

/// Lends waiting jobs to the hosts that have joined this pool. A host gets only jobs whose
/// toolchain it has, and loses those that it stops renewing.
class Lender {
 public:
  explicit Lender(host::Metrics& metrics);

  void serve(rpc::Server& server, Scheduler& scheduler, Intake& intake);
  /// Gives each host that is asking a job that it can do. For the loop's thread.
  void match(Scheduler& scheduler);

 private:
  class Offer;
  struct Loan {
    rpc::SessionId borrower{};
    std::shared_ptr<const ReadyJob> ready;
    Deadline expiry = Deadline::never();
    std::optional<Result<Product>> outcome{};
  };

  Status borrow(const rpc::Call<schema::CompileBorrow>& call);
  /// Runs on the job's thread, from the loan to its end.
  Result<Product> lend(const Offer& offer, const std::shared_ptr<const ReadyJob>& ready,
                       const Limits& limits, const std::stop_token& stop);
  Result<rpc::Call<schema::CompileFetch>::Reply> fetch(const rpc::Call<schema::CompileFetch>& call);
  void renew(const rpc::Call<schema::CompileRenew>& call);
  void deliver(const rpc::Call<schema::CompileDeliver>& call);
  void forget(const rpc::Peer& peer);
  /// Null unless the peer holds it. Needs the mutex.
  Loan* find(std::uint64_t id, const rpc::Peer& peer);

  host::Gauge& joined_;
  host::Counter& lent_;
  /// For each host, its unanswered offer or null. For the loop's thread.
  std::map<rpc::SessionId, std::shared_ptr<Offer>> hosts_;

  std::mutex mutex_;
  std::condition_variable_any settled_;
  std::map<std::uint64_t, Loan> loans_;
  /// Hosts that have lost a job, and must ask afresh before they get another.
  std::vector<rpc::SessionId> doubted_;
};

}  // namespace stoker::compile
