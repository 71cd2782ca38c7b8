#include "compile_worker/nvrtc_toolchain.h"

#include "services/client/compile/words.h"

namespace stoker::compile {

Result<Product> NvrtcToolchain::build(const ReadyJob& ready, const Limits& limits,
                                      const std::stop_token& stop) {
  const Job& job = ready.job;
  STOKER_ASSIGN(const Workspace workspace, open_workspace(ready));
  if (job.has_own_source()) {
    STOKER_TRY(workspace.directory().write(job.source_path, job.source_text));
  }
  std::vector<std::string> arguments{installation().driver, installation().name.program, "./output",
                                     job.source_path};
  append(arguments, job.flags);
  STOKER_ASSIGN(std::string log, workspace.run(arguments, limits, stop));
  STOKER_ASSIGN(const std::string packed, workspace.read("output"));
  STOKER_ASSIGN(Product product, unpack_product(packed));
  product.log = std::move(log);
  return product;
}

}  // namespace stoker::compile
