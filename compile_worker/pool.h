#pragma once

#include <functional>
#include <memory>

#include "compile_worker/remote/joined_hosts.h"
#include "compile_worker/remote/joined_pool.h"
#include "services/host/service.h"

namespace stoker::compile {

/// Owns the parts of a running `stoker-compile`, and serves the requests of its clients. A build
/// goes from `serve` through `prepare` and `enqueue` to the `Scheduler`, which has a `Worker` run
/// it. Only the event loop's thread may call the public functions.
class Pool {
 public:
  /// Registers the handlers. `scratch` holds all of the pool's files, and is removed with it.
  Pool(const host::Context& context, const Sandbox& sandbox, TemporaryDirectory scratch);

  /// From now on, free workers also take builds from the pool that these options reach.
  void join(rpc::ChannelOptions pool);
  /// Applies the settings. `warm_time` is how long an idle Triton worker is kept.
  void resize(const PoolCapacity& capacity, Duration warm_time);
  /// Sends all builds back to their clients, and calls `done` once no compiler is running.
  void close(std::function<void()> done) { scheduler_.close(std::move(done)); }

  bool has_builds() const { return scheduler_.busy(); }
  /// Whether the daemon must not exit as idle: it has builds, or has joined another pool.
  bool busy() const { return has_builds() || joined_pool_; }
  /// An error if the disk is stuck, or if the pool that this one has joined cannot be reached.
  Status health() const;

 private:
  using Submission = rpc::Call<schema::CompileSubmit>;

  void serve(rpc::Server& server);
  /// Runs on the preparer's thread. Either asks the client for missing inputs, or has the loop's
  /// thread `enqueue` the build.
  Status prepare(const Submission& call);
  void enqueue(const Submission& call, std::shared_ptr<const ReadyBuild> ready);
  void cancel(const rpc::Call<schema::CompileCancel>& call);
  /// The work that is done every second.
  void tick();

  EventLoop& loop_;
  host::Metrics& metrics_;
  Duration warm_time_{};
  // The order matters. Members are destroyed last to first, so each goes before what its threads
  // use.
  TemporaryDirectory scratch_;
  WorkspaceContext workspace_context_;
  InputStore inputs_;
  ToolchainRegistry toolchains_;
  Worker worker_;
  JoinedHosts joined_hosts_;
  Scheduler scheduler_;
  std::unique_ptr<JoinedPool> joined_pool_;
  BuildPreparer preparer_;
};

}  // namespace stoker::compile
