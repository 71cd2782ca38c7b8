#pragma once

#include "compile_worker/toolchains/toolchain.h"

namespace stoker::compile {

/// CUDA C++ to cubins, PTX and bundles, through stoker-nvrtc. It needs no GPU.
class NvrtcToolchain final : public Toolchain {
 public:
  using Toolchain::Toolchain;
  Result<Product> build(const ReadyBuild& ready, const BuildLimits& limits,
                        const std::stop_token& stop) override;
};

}  // namespace stoker::compile
