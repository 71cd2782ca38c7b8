#pragma once

#include "compile_worker/toolchains/toolchain.h"

namespace stoker::compile {

/// Compiles one CUDA source with nvcc and GCC, for all the architectures that its flags name.
class NvccToolchain final : public Toolchain {
 public:
  using Toolchain::Toolchain;

  Result<Product> build(const ReadyBuild& ready, const BuildLimits& limits,
                        const std::stop_token& stop) override;

 private:
  /// Builds from the workspace's paths, which gives an output that suits any checkout.
  Result<Product> build_anywhere(const ReadyBuild& ready, const BuildLimits& limits,
                                 const std::stop_token& stop) const;
  /// Builds with every file at the requester's own path. This is for a spec with a working
  /// directory, since no flag changes the paths that nvcc writes into device code.
  Result<Product> build_in_place(const ReadyBuild& ready, const BuildLimits& limits,
                                 const std::stop_token& stop) const;
  /// Runs nvcc once. `host_flags` replace the spec's, and `inputs` end the command.
  Result<Product> run_nvcc(const BuildSpec& spec, const Workspace& workspace,
                           std::vector<std::string> host_flags,
                           const std::vector<std::string>& inputs, const BuildLimits& limits,
                           const std::stop_token& stop) const;
};

}  // namespace stoker::compile
