#include "services/client/compile/nvcc_plan.h"

#include <array>

#include "services/client/compile/nvcc_command.h"
#include "services/contracts/compile/gcc_installation.h"
#include "services/contracts/compile/nvcc_installation.h"
#include "services/contracts/compile/real_compiler.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

/// nvcc includes the first of these before the source, and the rest in the code that it generates.
constexpr std::array kImplicitHeaders{"cuda_runtime.h", "crt/host_runtime.h",
                                      "fatbinary_section.h"};

/// nvcc's profile adds to these variables, and so a value in the environment reaches its passes.
Status check_nvcc_variables(const Requester& requester) {
  for (const char* name : {"INCLUDES", "SYSTEM_INCLUDES", "CUDAFE_FLAGS", "PTXAS_FLAGS",
                           "OCG_FLAGS", "NVVM_FLAGS", "LLVMC_FLAGS", "LLVMDIS_FLAGS", "NVASM_FLAGS",
                           "OPENCC_FLAGS", "NV_NVVM_VERSION", "compiler-bindir"}) {
    if (!requester.variable(name).empty()) {
      return fail(Code::kUnsupported, "{} is set", name);
    }
  }
  return {};
}

Result<NvccCommand> parse_with_variables(const Requester& requester,
                                         std::span<const std::string> arguments) {
  STOKER_ASSIGN(auto words, split_nvcc_options(requester.variable("NVCC_PREPEND_FLAGS")));
  STOKER_ASSIGN(const auto last, split_nvcc_options(requester.variable("NVCC_APPEND_FLAGS")));
  words.insert(words.end(), arguments.begin(), arguments.end());
  append(words, last);
  return parse_nvcc_command(words, requester.directory);
}

/// Identifies the GCC that nvcc would run. nvcc puts its own folder at the start of PATH.
Result<Installation> find_host_compiler(Requester requester, const Path& nvcc, std::string name) {
  requester.environment["PATH"].insert(0, nvcc.parent_path().native() + ':');
  if (name.empty()) {
    name = requester.variable("NVCC_CCBIN");
  }
  if (name.empty() || FileStamp::of(requester.directory / name).is_directory()) {
    name = Path(name) / "gcc";
  }
  std::vector<std::string> command;
  if (Path(name).filename() == "stoker-c++") {
    STOKER_ASSIGN(command, real_compiler(requester));
  } else {
    STOKER_ASSIGN(command.emplace_back(), compiler_named(requester, name));
  }
  const std::vector<std::string> probe{"-E", "-x", "c++", "/dev/null"};
  STOKER_ASSIGN(Installation gcc, find_compiler(requester, command, probe));
  if (is_clang(gcc)) {
    return fail(Code::kUnsupported, "nvcc's host compiler is not GCC");
  }
  return gcc;
}

/// Returns the command by which nvcc preprocesses the source in every pass, less the source.
std::vector<std::string> nvcc_preprocessor(const Installation& nvcc, const NvccCommand& command,
                                           const SourcePlanner& planner) {
  std::vector<std::string> arguments{nvcc.driver, "-ccbin", nvcc.name.components.at(0), "-x", "cu"};
  for (const std::string& flag : command.machine_flags) {
    arguments.push_back("-Xcompiler=" + flag);
  }
  for (const std::string& flag : planner.search_flags()) {
    const bool only_gcc_knows_it = flag == "-nostdinc" || flag == "-fno-canonical-system-headers";
    arguments.push_back(only_gcc_knows_it ? "-Xcompiler=" + flag : flag);
  }
  for (const std::string& flag : command.flags) {
    if (flag != command.phase) {
      arguments.push_back(flag);
    }
  }
  return arguments;
}

}  // namespace

bool is_nvcc(const std::vector<std::string>& compiler) {
  return compiler.size() == 1 && Path(compiler.front()).filename() == "nvcc";
}

Result<CxxPlan> plan_nvcc(const Requester& requester, const Path& program,
                          std::span<const std::string> arguments) {
  STOKER_ASSIGN(NvccCommand command, parse_with_variables(requester, arguments));
  STOKER_TRY(check_gcc_command(requester, command));
  STOKER_TRY(check_nvcc_variables(requester));
  if (FileStamp::of(requester.directory / kImplicitHeaders[0]).is_file()) {
    return fail(Code::kUnsupported, "a {} here hides the toolkit's", kImplicitHeaders[0]);
  }
  STOKER_ASSIGN(const Path driver, find_nvcc(program));
  STOKER_ASSIGN(const Installation gcc,
                find_host_compiler(requester, driver, command.host_compiler));
  STOKER_ASSIGN(const Installation nvcc,
                identify_nvcc(requester.launcher, requester.memo, driver, gcc));
  for (const std::string& directory : nvcc.include_directories) {
    command.include_directories.push_back({"-I", directory});
  }
  for (const std::string& directory : nvcc.other_include_directories) {
    command.include_directories.push_back({"-isystem", directory});
  }

  CxxPlan cxx;
  cxx.command = static_cast<const CxxCommand&>(command);
  BuildSpec& spec = cxx.plan.spec;
  spec.toolchain = nvcc.name;
  STOKER_ASSIGN(spec.flags, resolve_native(requester, gcc, command.machine_flags));
  SourcePlanner planner(requester, gcc, cxx);
  for (const auto* directories : {&nvcc.include_directories, &nvcc.other_include_directories}) {
    for (const std::string& directory : *directories) {
      planner.mark_as_toolkits(directory);
    }
  }
  for (const char* name : kImplicitHeaders) {
    planner.add_implicit_header(name);
  }
  if (planner.has_predefining_header()) {
    planner.add_implicit_header(kPredefiningHeader);
    append(spec.flags, {"-include", kPredefiningHeader});
  }
  // The pool builds in place whenever the spec has a working directory, which is also so for debug
  // information that cannot have placeholders.
  const bool in_place = command.device_code_has_paths || planner.needs_real_debug_paths();
  STOKER_TRY(planner.add_source(nvcc_preprocessor(nvcc, command, planner), in_place));
  STOKER_TRY(planner.finish());
  spec.flags.emplace_back(kEndOfHostFlags);
  append(spec.flags, command.flags);
  return cxx;
}

}  // namespace stoker::compile
