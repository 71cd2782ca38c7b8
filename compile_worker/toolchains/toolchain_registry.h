#pragma once

#include <list>
#include <memory>

#include "compile_worker/toolchains/toolchain_kinds.h"

namespace stoker::compile {

/// The toolchains that this pool has been asked for lately, by digest.
class ToolchainRegistry {
 public:
  ToolchainRegistry(const WorkspaceContext& workspace_context, Memo memo, host::Metrics& metrics);

  /// One that is not known yet is looked for where the requester has it, and then where this
  /// process would find its own. That runs its programs outside the sandbox, so the requester must
  /// be this pool's user or the pool that it has joined. Not thread-safe.
  Result<std::shared_ptr<Toolchain>> find(const ToolchainName& name);

  /// See `Toolchain::cool`. Not thread-safe.
  void stop_idle_workers(Duration idle);

  /// Whether a build that has just ended can have used no other toolchain. Thread-safe.
  Status check_unchanged(Toolchain& toolchain) const;

 private:
  Result<Installation> identify(const ToolchainName& name) const;
  Result<Installation> locate(const ToolchainKind& kind, const ToolchainName& name) const;

  const WorkspaceContext& workspace_context_;
  Memo memo_;
  ToolchainMetrics metrics_;
  std::list<std::shared_ptr<Toolchain>> known_;  ///< The latest used first.
};

}  // namespace stoker::compile
