#pragma once

#include <memory>
#include <stop_token>

#include "compile_worker/queue/input_store.h"
#include "compile_worker/sandbox/workspace.h"

namespace stoker::compile {

class Toolchain;

/// A build whose toolchain and inputs are all here.
struct ReadyBuild {
  BuildSpec spec;
  cache::Key cache_key;
  std::shared_ptr<Toolchain> toolchain;
  std::shared_ptr<const InputTree> headers;
  std::shared_ptr<const InputTree> libraries;
};

/// One installation of one kind of compiler. Thread-safe.
class Toolchain {
 public:
  Toolchain(const WorkspaceContext& workspace_context, Installation installation,
            TemporaryDirectory root)
      : workspace_context_(workspace_context),
        installation_(std::move(installation)),
        root_(std::move(root)) {}
  virtual ~Toolchain() = default;

  /// Its errors are those of `interpret_run`.
  virtual Result<Product> build(const ReadyBuild& ready, const BuildLimits& limits,
                                const std::stop_token& stop) = 0;

  /// Ends the processes that have been waiting for a build for this long.
  virtual void stop_idle_workers(Duration /*idle*/) {}

  bool has_complete_root() const {
    return workspace_context_.sandbox.is_complete(root_.path(), installation_);
  }
  const Installation& installation() const { return installation_; }

 protected:
  const WorkspaceContext& workspace_context() const { return workspace_context_; }
  Result<Workspace> open_workspace() const {
    return Workspace::create(workspace_context_, installation_, root_.path());
  }
  /// A workspace that shows the build's headers and libraries.
  Result<Workspace> open_workspace(const ReadyBuild& ready) const;
  /// Runs `command`, followed by the name of its output, the build's source and its flags.
  Result<Product> run_on_source(std::vector<std::string> command, const ReadyBuild& ready,
                                const BuildLimits& limits, const std::stop_token& stop) const;

 private:
  const WorkspaceContext& workspace_context_;
  Installation installation_;
  TemporaryDirectory root_;
};

}  // namespace stoker::compile
