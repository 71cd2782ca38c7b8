#pragma once

#include <functional>
#include <memory>

#include "compile_worker/remote/joined_hosts.h"
#include "compile_worker/remote/joined_pool.h"
#include "services/host/service.h"

namespace stoker::compile {

/// The parts of a running pool, and the requests of its clients. Only the loop's thread may use it.
class Pool {
 public:
  Pool(const host::Context& context, const Sandbox& sandbox, TemporaryDirectory scratch);

  /// From now on, free workers also take the builds of that pool.
  void join(rpc::ChannelOptions pool);
  void resize(const PoolCapacity& capacity, Duration warm_time);
  void close(std::function<void()> done) { scheduler_.close(std::move(done)); }

  bool busy() const { return scheduler_.busy() || joined_pool_; }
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
  // Each is destroyed before what its threads use.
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
