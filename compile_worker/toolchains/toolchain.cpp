#include "compile_worker/toolchains/toolchain.h"

#include "services/contracts/compile/string_list.h"

namespace stoker::compile {

Result<Workspace> Toolchain::open_workspace(const ReadyBuild& ready) const {
  STOKER_ASSIGN(Workspace workspace, open_workspace());
  workspace.show(kHeaderDirectory, ready.headers->directory.path());
  workspace.show(kLibraryDirectory, ready.libraries->directory.path());
  return workspace;
}

Result<Product> Toolchain::run_on_source(std::vector<std::string> command, const ReadyBuild& ready,
                                         const BuildLimits& limits,
                                         const std::stop_token& stop) const {
  const BuildSpec& spec = ready.spec;
  STOKER_ASSIGN(const Workspace workspace, open_workspace(ready));
  if (spec.has_inline_source()) {
    STOKER_TRY(workspace.directory().write(spec.source_path, spec.source_text));
  }
  append(command, {"./output", spec.source_path});
  append(command, spec.flags);
  Product product;
  STOKER_ASSIGN(product.log, workspace.run(command, limits, stop));
  STOKER_ASSIGN(product.bytes, workspace.read("output"));
  return product;
}

}  // namespace stoker::compile
