#pragma once

#include "compile_worker/toolchains/toolchain.h"

namespace stoker::compile {

/// Compiles C and C++ to objects and shared objects with Clang.
class ClangToolchain final : public Toolchain {
 public:
  using Toolchain::Toolchain;

  Result<Product> build(const ReadyBuild& ready, const BuildLimits& limits,
                        const std::stop_token& stop) override;
};

}  // namespace stoker::compile
