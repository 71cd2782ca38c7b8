#pragma once

#include <memory>
#include <string_view>

#include "compile_worker/toolchains/toolchain.h"
#include "services/host/metrics.h"

namespace stoker::compile {

/// The metrics that particular toolchains update. They belong to the registry, and are never null.
struct ToolchainMetrics {
  explicit ToolchainMetrics(host::Metrics& metrics);

  host::Counter* precompiled_builds;
  host::Gauge* warm_workers;
};

/// How the pool finds and runs one kind of compiler. toolchain_kinds.cpp has one for each.
struct ToolchainKind {
  /// Returns the kind with this name, such as "gcc". `Unsupported` if there is none.
  static Result<const ToolchainKind*> named(std::string_view name);

  std::string_view name;
  /// Identifies whatever is installed on this host at the requester's paths. The caller must check
  /// that it has the requester's digest.
  Result<Installation> (*identify)(Launcher&, const Memo&, const ToolchainName&);
  /// Finds the installation that this process would use for a build of its own. It is null for a
  /// kind that has no usual place, such as Triton.
  Result<Installation> (*find_own)(const Requester& self);
  /// Constructs the kind's subclass of `Toolchain`.
  std::shared_ptr<Toolchain> (*make)(const WorkspaceContext&, Installation, TemporaryDirectory root,
                                     const ToolchainMetrics&);
};

}  // namespace stoker::compile
