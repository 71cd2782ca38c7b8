#include "compile_worker/glsl_toolchain.h"

#include "services/client/compile/words.h"

namespace stoker::compile {

Result<Product> GlslToolchain::build(const ReadyJob& ready, const Limits& limits,
                                     const std::stop_token& stop) {
  const Job& job = ready.job;
  STOKER_ASSIGN(const Workspace workspace, open_workspace(ready));
  if (job.has_own_source()) {
    STOKER_TRY(workspace.directory().write(job.source_path, job.source_text));
  }
  std::vector<std::string> arguments{installation().driver, "./output", job.source_path};
  append(arguments, job.flags);
  Product product;
  STOKER_ASSIGN(product.log, workspace.run(arguments, limits, stop));
  STOKER_ASSIGN(product.bytes, workspace.read("output"));
  return product;
}

}  // namespace stoker::compile
