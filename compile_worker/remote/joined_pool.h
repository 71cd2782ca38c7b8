#pragma once

#include <map>
#include <set>

#include "compile_worker/queue/build_preparer.h"
#include "compile_worker/queue/scheduler.h"
#include "services/rpc/channel.h"
#include "services/schema/compile.capnp.h"

namespace stoker::compile {

/// Whenever a worker here is free, borrows a job from the pool that this one has joined. It keeps
/// trying while that pool is away. Only the loop's thread may use it.
class Borrower {
 public:
  Borrower(rpc::ChannelOptions lender, EventLoop& loop, Scheduler& scheduler, Intake& intake);

  /// Asks for a job, unless it is asking already or has no room.
  void ask();
  /// Keeps the jobs that it holds, and drops those that have been called back. Call every second.
  void renew();
  /// Why the other pool cannot be reached, if so.
  Status health() const { return health_; }

 private:
  using Offer = rpc::Reply<schema::CompileBorrow>;
  struct Search {
    bool found;
    /// When to look again, since toolchains get installed.
    Deadline stale;
  };

  /// Calls `done` on the loop's thread.
  template <class Method, class Done>
  void send(rpc::Request<Method>& request, const Done& done);

  void ask_again();
  Status consider(const Offer& offer);
  void look_for(const ToolchainName& name);
  void take(const Offer& offer, Job job);
  /// Runs on the intake's thread.
  Result<std::shared_ptr<const ReadyJob>> gather(std::uint64_t loan, const Job& job);
  void deliver(std::uint64_t loan, const Result<Answer>& answer);
  void drop(std::uint64_t loan);
  void report(const Status& status);

  EventLoop& loop_;
  Scheduler& scheduler_;
  Intake& intake_;
  std::string address_;
  bool joined_ = false;
  Status health_;
  /// From a request for a job until what came of it has been dealt with.
  bool asking_ = false;
  std::map<Digest, Search> toolchains_;
  std::set<std::uint64_t> loans_;
  rpc::Channel channel_;
};

}  // namespace stoker::compile
