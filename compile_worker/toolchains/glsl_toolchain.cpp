#include "compile_worker/toolchains/glsl_toolchain.h"

namespace stoker::compile {

Result<Product> GlslToolchain::build(const ReadyBuild& ready, const BuildLimits& limits,
                                     const std::stop_token& stop) {
  return run_on_source({installation().driver}, ready, limits, stop);
}

}  // namespace stoker::compile
