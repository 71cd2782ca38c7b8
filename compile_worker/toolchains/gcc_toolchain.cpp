#include "compile_worker/toolchains/gcc_toolchain.h"

#include <algorithm>

#include "compile_worker/toolchains/gcc_arguments.h"
#include "services/contracts/compile/record.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

constexpr std::string_view kPrecompiledDirectory = "stoker.pch";
constexpr const char* kPreambleFile = "stoker-preamble.h";
/// With less header text than this, a precompiled header saves too little time to be worth making.
constexpr Bytes kWorthPrecompiling = mebibytes(4);

/// GCC's precompiled headers forget the pragmas that are still in force at their end, so using one
/// could change the generated code. This text is appended to the header, and fails to compile if
/// such a pragma is in force.
constexpr const char* kNoPragmaInForce = R"(
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wattributes"
#pragma GCC diagnostic ignored "-Wredundant-decls"
void __stoker_plain();
__attribute__((visibility("protected"))) void __stoker_plain();
#pragma GCC diagnostic pop
struct __stoker_unpacked { char __attribute__((aligned(64))) __member; };
static_assert(__alignof__(__stoker_unpacked) == 64, "#pragma pack is in force");
static_assert(!__builtin_has_attribute(__stoker_plain, target), "#pragma target is in force");
static_assert(!__builtin_has_attribute(__stoker_plain, optimize), "#pragma optimize is in force");
)";

/// Builds can share a precompiled header only if all of these are equal.
Digest precompiled_header_id(const BuildSpec& spec, const std::string& includes) {
  Hasher hasher;
  hasher.field(pack_record("flags", spec.flags)).field(pack_record("forced", spec.forced_includes));
  return hasher.field(includes).field(spec.headers).field(spec.working_directory).finish();
}

}  // namespace

std::vector<std::string> GccToolchain::command_for(const BuildSpec& spec,
                                                   const Workspace& workspace) const {
  std::vector<std::string> arguments{installation().driver};
  append(arguments, spec.flags);
  append(arguments, forbid_time_macro("__TIMESTAMP__"));
  append(arguments, path_maps(spec, workspace));
  return arguments;
}

Result<PrecompiledHeader> GccToolchain::precompile(const ReadyBuild& ready,
                                                   const std::string& includes,
                                                   const BuildLimits& limits,
                                                   const std::stop_token& stop) const {
  STOKER_ASSIGN(Workspace workspace, open_workspace(ready));
  const std::string header = fmt::format("{}/{}", kPrecompiledDirectory, kPreambleFile);
  STOKER_TRY(workspace.directory().write(header, includes + kNoPragmaInForce));
  std::vector<std::string> arguments = command_for(ready.spec, workspace);
  append(arguments, forced_includes(ready.spec));
  append(arguments, {"-x", "c++-header", header, "-o", header + ".gch"});
  STOKER_ASSIGN(std::string log, workspace.run(arguments, limits, stop));
  // If GCC rejects a precompiled header, it silently reads the header's text instead, which lacks
  // the forced includes. Replace that text with something that fails, so that the build is tried
  // again without it.
  STOKER_TRY(
      workspace.directory().write(header, "#include <stoker: precompiled header refused>\n"));
  return PrecompiledHeader{std::move(workspace), std::move(log)};
}

Result<Product> GccToolchain::build(const ReadyBuild& ready, const BuildLimits& limits,
                                    const std::stop_token& stop) {
  const BuildSpec& spec = ready.spec;
  const Preamble preamble = split_preamble(spec.source_text);
  PrecompiledHeaders::Header header;
  // With `-w` nothing is precompiled, because it would silence a check in `kNoPragmaInForce`.
  if (!spec.is_c && !preamble.includes.empty() && ready.headers->size >= kWorthPrecompiling &&
      std::ranges::count(spec.flags, "-w") == 0) {
    const Digest id = precompiled_header_id(spec, preamble.includes);
    if (spec.headers_only) {
      precompiled_.expect(id);
    }
    header = precompiled_.get(id, stop,
                              [&] { return precompile(ready, preamble.includes, limits, stop); });
  }
  if (spec.headers_only) {
    return Product{};
  }
  if (header) {
    auto product = compile(ready, header.get(), preamble.rest, limits, stop);
    if (product) {
      precompiled_builds_.Increment();
    }
    // The precompiled header may be why it failed, so try again without it. For example, it forgets
    // a pragma that silences a warning, which fails a correct source under -Werror.
    if (product ||
        (product.error().code != Code::kUnsupported && !rejects_source(product.error()))) {
      return product;
    }
  }
  return compile(ready, nullptr, spec.source_text, limits, stop);
}

Result<Product> GccToolchain::compile(const ReadyBuild& ready, const PrecompiledHeader* header,
                                      std::string_view text, const BuildLimits& limits,
                                      const std::stop_token& stop) const {
  const BuildSpec& spec = ready.spec;
  STOKER_ASSIGN(Workspace workspace, open_workspace(ready));
  std::vector<std::string> arguments = command_for(spec, workspace);
  if (spec.has_inline_source()) {
    STOKER_TRY(workspace.directory().write(spec.source_path, text));
  }
  if (header != nullptr) {
    workspace.show(kPrecompiledDirectory,
                   header->workspace.directory().path() / kPrecompiledDirectory);
    append(arguments, {"-include", fmt::format("{}/{}", kPrecompiledDirectory, kPreambleFile)});
  } else {
    append(arguments, forced_includes(spec));
  }
  append(arguments, inputs_and_output(spec));
  const bool assembles_unconfined = !workspace.is_confined() && !spec.source_path.empty();
  if (assembles_unconfined) {
    arguments.emplace_back(kListAssemblerInputs);
  }

  Product product;
  STOKER_ASSIGN(product.log, workspace.run(arguments, limits, stop));
  if (assembles_unconfined) {
    STOKER_TRY(check_files_read(workspace, kAssemblerInputs));
  }
  STOKER_ASSIGN(product.bytes, workspace.read("output"));
  if (header != nullptr) {
    product.log.insert(0, header->log);
  }
  return product;
}

}  // namespace stoker::compile
