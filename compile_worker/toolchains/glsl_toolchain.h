#pragma once

#include "compile_worker/toolchains/toolchain.h"

namespace stoker::compile {

/// Compiles GLSL compute shaders to SPIR-V by running `stoker-glsl`. It needs no Vulkan driver.
class GlslToolchain final : public Toolchain {
 public:
  using Toolchain::Toolchain;
  Result<Product> build(const ReadyBuild& ready, const BuildLimits& limits,
                        const std::stop_token& stop) override;
};

}  // namespace stoker::compile
