#include "compile_worker/toolchains/clang_toolchain.h"

#include "compile_worker/toolchains/gcc_arguments.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {

Result<Product> ClangToolchain::build(const ReadyBuild& ready, const BuildLimits& limits,
                                      const std::stop_token& stop) {
  const BuildSpec& spec = ready.spec;
  if (spec.headers_only) {
    return Product{};
  }
  STOKER_ASSIGN(Workspace workspace, open_workspace(ready));
  if (!workspace.is_confined()) {
    return fail(Code::kUnsupported,
                "Clang does not say what its assembler reads, so it is cached only in a sandbox");
  }
  if (spec.has_inline_source()) {
    STOKER_TRY(workspace.directory().write(spec.source_path, spec.source_text));
  }
  // Clang either ignores an invalid date or refuses to start, so all three macros are forbidden.
  workspace.variables().erase("SOURCE_DATE_EPOCH");
  std::vector<std::string> arguments{installation().driver};
  append(arguments, spec.flags);
  if (!spec.source_path.empty()) {
    for (const char* macro : {"__DATE__", "__TIME__", "__TIMESTAMP__"}) {
      append(arguments, forbid_time_macro(macro));
    }
    arguments.emplace_back("-Werror=invalid-token-paste");
    append(arguments, path_maps(spec, workspace));
    append(arguments, forced_includes(spec));
  }
  append(arguments, inputs_and_output(spec));

  Product product;
  STOKER_ASSIGN(product.log, workspace.run(arguments, limits, stop));
  STOKER_ASSIGN(product.bytes, workspace.read_only_output());
  return product;
}

}  // namespace stoker::compile
