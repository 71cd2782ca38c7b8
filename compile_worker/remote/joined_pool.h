#pragma once

#include <map>
#include <set>

#include "compile_worker/queue/build_preparer.h"
#include "compile_worker/queue/scheduler.h"
#include "services/rpc/channel.h"
#include "services/schema/compile.capnp.h"

namespace stoker::compile {

/// This host's side of `compile.join`. Whenever a worker here is free, it asks the pool that it has
/// joined for a build, fetches the inputs, runs the build through the local scheduler, and delivers
/// the product. While that pool cannot be reached, it keeps trying. `JoinedHosts` is the other
/// side, and explains assignments.
///
/// Only the event loop's thread may use it.
class JoinedPool {
 public:
  /// `pool` says how to reach the other pool. The other arguments must outlive this object.
  JoinedPool(rpc::ChannelOptions pool, EventLoop& loop, Scheduler& scheduler,
             BuildPreparer& preparer);

  /// Asks for a build, unless a request is already under way or no worker is free.
  void ask_for_work();
  /// Renews this host's assignments, and cancels the builds of those that have ended. Call it every
  /// second.
  void renew();
  /// An error that says why the other pool cannot be joined, or OK.
  Status health() const { return health_; }

 private:
  using WorkReply = rpc::Reply<schema::CompileBorrow>;
  /// Whether this host has a toolchain that the other pool asked about.
  struct ToolchainSearch {
    bool found;
    /// When to search again, since the toolchain may have been installed or removed by then.
    Deadline stale;
  };

  /// Sends a request, and calls `done` with the reply on the event loop's thread.
  template <class Method, class Done>
  void send(rpc::Request<Method>& request, const Done& done);

  void ask_again();
  Status handle_work(const WorkReply& work);
  void look_for(const ToolchainName& name);
  void start_build(const WorkReply& work, BuildSpec spec);
  /// Fetches the inputs that this host lacks. It blocks, so it runs on the preparer's thread.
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
  /// True from when work is asked for until the reply has been acted on. That includes fetching a
  /// build's inputs, so that one free worker does not take several builds.
  bool asking_ = false;
  std::map<Digest, ToolchainSearch> toolchains_;
  std::set<std::uint64_t> assignments_;
  rpc::Channel channel_;
};

}  // namespace stoker::compile
