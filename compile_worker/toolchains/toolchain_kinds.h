#pragma once

#include <memory>
#include <string_view>

#include "compile_worker/toolchains/toolchain.h"
#include "services/host/metrics.h"

namespace stoker::compile {

struct ToolchainMetrics {
  explicit ToolchainMetrics(host::Metrics& metrics);

  host::Counter* precompiled_builds;
  host::Gauge* warm_workers;
};

/// How the pool finds and runs one kind of compiler.
struct ToolchainKind {
  /// `Unsupported` if there is none of that name.
  static Result<const ToolchainKind*> named(std::string_view name);

  std::string_view name;
  /// The installation where a requester says that it has one.
  Result<Installation> (*identify)(Launcher&, const Memo&, const ToolchainName&);
  /// The one that this process would use itself. Null if only a requester can say.
  Result<Installation> (*find_own)(const Requester& self);
  std::shared_ptr<Toolchain> (*make)(const WorkspaceContext&, Installation, TemporaryDirectory root,
                                     const ToolchainMetrics&);
};

}  // namespace stoker::compile
