#pragma once

#include "compile_worker/toolchains/toolchain.h"

namespace stoker::compile {

/// Compiles CUDA C++ to a cubin, PTX or a bundle of them by running `stoker-nvrtc`. It needs no
/// GPU.
class NvrtcToolchain final : public Toolchain {
 public:
  using Toolchain::Toolchain;
  Result<Product> build(const ReadyBuild& ready, const BuildLimits& limits,
                        const std::stop_token& stop) override;
};

}  // namespace stoker::compile
