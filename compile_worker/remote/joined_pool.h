#pragma once

#include <map>
#include <set>

#include "compile_worker/queue/build_preparer.h"
#include "compile_worker/queue/scheduler.h"
#include "services/rpc/channel.h"
#include "services/schema/compile.capnp.h"

namespace stoker::compile {

/// Whenever a worker here is free, borrows a build from the pool that this one has joined. It keeps
/// trying while that pool is away. Only the loop's thread may use it.
class JoinedPool {
 public:
  JoinedPool(rpc::ChannelOptions pool, EventLoop& loop, Scheduler& scheduler,
             BuildPreparer& preparer);

  /// Asks for a build, unless it is asking already or has no room.
  void ask_for_work();
  /// Keeps the builds that it holds, and drops those that have been called back. Call every second.
  void renew();
  /// Why the other pool cannot be reached, if so.
  Status health() const { return health_; }

 private:
  using WorkReply = rpc::Reply<schema::CompileBorrow>;
  struct ToolchainSearch {
    bool found;
    /// When to look again, since toolchains get installed.
    Deadline stale;
  };

  /// Calls `done` on the loop's thread.
  template <class Method, class Done>
  void send(rpc::Request<Method>& request, const Done& done);

  void ask_again();
  Status handle_work(const WorkReply& work);
  void look_for(const ToolchainName& name);
  void start_build(const WorkReply& work, BuildSpec spec);
  /// Runs on the intake's thread.
  Result<std::shared_ptr<const ReadyBuild>> fetch_inputs(std::uint64_t assignment,
                                                         const BuildSpec& spec);
  void deliver(std::uint64_t assignment, const Result<PoolResult>& answer);
  void drop(std::uint64_t assignment);
  void set_health(const Status& status);

  EventLoop& loop_;
  Scheduler& scheduler_;
  BuildPreparer& preparer_;
  std::string address_;
  bool joined_ = false;
  Status health_;
  /// From a request for a build until what came of it has been dealt with.
  bool asking_ = false;
  std::map<Digest, ToolchainSearch> toolchains_;
  std::set<std::uint64_t> assignments_;
  rpc::Channel channel_;
};

}  // namespace stoker::compile
