#pragma once

#include <list>
#include <memory>

#include "compile_worker/toolchains/toolchain_kinds.h"

namespace stoker::compile {

/// The toolchains that this pool has used lately, by kind and digest. Only `check_unchanged` is
/// thread-safe. The rest is for the preparer's thread.
class ToolchainRegistry {
 public:
  ToolchainRegistry(const WorkspaceContext& workspace_context, Memo memo, host::Metrics& metrics);

  /// Returns the toolchain with the name's digest, or an error if this host lacks it. A new one is
  /// looked for at the requester's paths, and then where this process would find its own.
  ///
  /// Identifying a toolchain runs its programs outside the sandbox. So the requester must be
  /// trusted: either this pool's own user, or the pool that it has joined.
  Result<std::shared_ptr<Toolchain>> find(const ToolchainName& name);

  /// Calls `Toolchain::stop_idle_workers` on each toolchain.
  void stop_idle_workers(Duration idle);

  /// Checks that the toolchain is still the one that its digest names. Call it after a build: if
  /// files were upgraded or removed meanwhile, the product must not be cached under that digest.
  Status check_unchanged(Toolchain& toolchain) const;

 private:
  Result<Installation> identify(const ToolchainName& name) const;
  Result<Installation> locate(const ToolchainKind& kind, const ToolchainName& name) const;

  const WorkspaceContext& workspace_context_;
  Memo memo_;
  ToolchainMetrics metrics_;
  /// The toolchains, most recently used first.
  std::list<std::shared_ptr<Toolchain>> known_;
};

}  // namespace stoker::compile
