#include "compile_worker/toolchains/nvrtc_toolchain.h"

namespace stoker::compile {

Result<Product> NvrtcToolchain::build(const ReadyBuild& ready, const BuildLimits& limits,
                                      const std::stop_token& stop) {
  STOKER_ASSIGN(Product ran, run_on_source({installation().driver, installation().name.program},
                                           ready, limits, stop));
  STOKER_ASSIGN(Product product, unpack_product(ran.bytes));
  product.log = std::move(ran.log);
  return product;
}

}  // namespace stoker::compile
