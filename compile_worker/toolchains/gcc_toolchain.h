#pragma once

#include "compile_worker/toolchains/precompiled_headers.h"
#include "compile_worker/toolchains/toolchain.h"
#include "services/host/metrics.h"

namespace stoker::compile {

/// Compiles C and C++ to objects and shared objects with GCC. When several builds start with the
/// same large C++ headers, it precompiles those.
class GccToolchain final : public Toolchain {
 public:
  /// `precompiled_builds` counts the builds that used a precompiled header.
  GccToolchain(const WorkspaceContext& workspace_context, Installation installation,
               TemporaryDirectory root, host::Counter& precompiled_builds)
      : Toolchain(workspace_context, std::move(installation), std::move(root)),
        precompiled_builds_(precompiled_builds) {}

  Result<Product> build(const ReadyBuild& ready, const BuildLimits& limits,
                        const std::stop_token& stop) override;

 private:
  /// The start of the command line, which precompiling and compiling share.
  std::vector<std::string> command_for(const BuildSpec& spec, const Workspace& workspace) const;
  Result<PrecompiledHeader> precompile(const ReadyBuild& ready, const std::string& includes,
                                       const BuildLimits& limits,
                                       const std::stop_token& stop) const;
  /// Runs GCC once. `header` may be null, and `text` replaces the text of an inline source.
  Result<Product> compile(const ReadyBuild& ready, const PrecompiledHeader* header,
                          std::string_view text, const BuildLimits& limits,
                          const std::stop_token& stop) const;

  host::Counter& precompiled_builds_;
  PrecompiledHeaders precompiled_;
};

}  // namespace stoker::compile
