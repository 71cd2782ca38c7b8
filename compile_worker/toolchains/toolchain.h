#pragma once

#include <memory>
#include <stop_token>

#include "compile_worker/queue/input_store.h"
#include "compile_worker/sandbox/workspace.h"

namespace stoker::compile {

class Toolchain;

/// A build whose toolchain and inputs are all on this host. Holding it keeps them there.
struct ReadyBuild {
  BuildSpec spec;
  cache::Key cache_key;
  std::shared_ptr<Toolchain> toolchain;
  std::shared_ptr<const InputTree> headers;
  std::shared_ptr<const InputTree> libraries;
};

/// One installed compiler, with the means to run it. There is a subclass for each kind of compiler.
/// Thread-safe: several builds may use it at once.
class Toolchain {
 public:
  /// `root` is the copy that `Sandbox::make_root` made. `workspace_context` must outlive the
  /// toolchain.
  Toolchain(const WorkspaceContext& workspace_context, Installation installation,
            TemporaryDirectory root)
      : workspace_context_(workspace_context),
        installation_(std::move(installation)),
        root_(std::move(root)) {}
  virtual ~Toolchain() = default;

  /// Runs the compiler and waits for it. A stop request kills it. `interpret_run` explains the
  /// errors.
  virtual Result<Product> build(const ReadyBuild& ready, const BuildLimits& limits,
                                const std::stop_token& stop) = 0;

  /// Ends any processes that the toolchain keeps between builds, if they have been idle for this
  /// long.
  virtual void stop_idle_workers(Duration /*idle*/) {}

  /// Whether the sandbox's copy of the toolchain still has every file.
  bool has_complete_root() const {
    return workspace_context_.sandbox.is_complete(root_.path(), installation_);
  }
  const Installation& installation() const { return installation_; }

 protected:
  const WorkspaceContext& workspace_context() const { return workspace_context_; }
  /// Makes an empty workspace.
  Result<Workspace> open_workspace() const {
    return Workspace::create(workspace_context_, installation_, root_.path());
  }
  /// Makes a workspace in which the build's headers and libraries can be read.
  Result<Workspace> open_workspace(const ReadyBuild& ready) const;
  /// Builds with a compiler whose command line is `command OUTPUT SOURCE FLAGS...`.
  Result<Product> run_on_source(std::vector<std::string> command, const ReadyBuild& ready,
                                const BuildLimits& limits, const std::stop_token& stop) const;

 private:
  const WorkspaceContext& workspace_context_;
  Installation installation_;
  TemporaryDirectory root_;
};

}  // namespace stoker::compile
