#include "services/client/compile/cxx_plan.h"

#include <algorithm>

#include "services/client/compile/link_plan.h"
#include "services/client/compile/nvcc_plan.h"
#include "services/contracts/compile/gcc_installation.h"
#include "services/contracts/compile/real_compiler.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

/// Refuses what only Clang gives a meaning that the cache key would not cover.
Status check_for_clang(const Requester& requester, const CxxCommand& command) {
  for (const auto& [name, value] : requester.environment) {
    if (name == "CCC_OVERRIDE_OPTIONS" || name.starts_with("CLANG_CONFIG_") ||
        name.starts_with("CC_PRINT_") || name.starts_with("CC_LOG_")) {
      return fail(Code::kUnsupported, "{} is set", name);
    }
  }
  // These read files from Clang's own folder, record paths, or search for headers differently.
  for (const std::string& flag : command.flags) {
    for (const std::string_view start :
         {"-fxray", "-fms-", "-fimplicit-module", "-fcxx-modules", "-fopenmp-targets", "-fsycl",
          "-fhip", "-fcoverage", "-ffile-compilation", "-fdebug-compilation", "-fno-integrated"}) {
      if (flag.starts_with(start)) {
        return fail(Code::kUnsupported, "the argument {}", flag);
      }
    }
  }
  for (const auto& [flag, path] : command.include_directories) {
    if (FileStamp::of(requester.directory / path).is_file()) {
      return fail(Code::kUnsupported, "{} may be a header map", path);
    }
  }
  return {};
}

/// Returns the flags that choose the processor, with "native" replaced by what it means here.
Result<std::vector<std::string>> processor_flags(const Requester& requester,
                                                 const Installation& gcc,
                                                 const CxxCommand& command) {
  std::vector<std::string> flags = command.machine_flags;
  if (is_clang(gcc) && join(flags, " ").find("=native") != std::string::npos) {
    // Clang's answer overrides flags such as -mno-avx, so it has to include their effect.
    std::ranges::copy_if(command.flags, std::back_inserter(flags),
                         [](const std::string& flag) { return flag.starts_with("-m"); });
  }
  return resolve_native(requester, gcc, flags);
}

Result<CxxPlan> plan_gcc_or_clang(const Requester& requester,
                                  const std::vector<std::string>& compiler,
                                  std::span<const std::string> arguments) {
  CxxPlan cxx;
  STOKER_ASSIGN(cxx.command, parse_cxx_command(arguments));
  const CxxCommand& command = cxx.command;
  STOKER_TRY(check_gcc_command(requester, command));
  STOKER_ASSIGN(const Installation gcc, find_compiler(requester, compiler, arguments));
  if (is_clang(gcc)) {
    STOKER_TRY(check_for_clang(requester, command));
  }
  BuildSpec& spec = cxx.plan.spec;
  spec.toolchain = gcc.name;
  spec.is_c = command.language == SourceLanguage::kC;
  if (command.language == SourceLanguage::kByDriver) {
    STOKER_ASSIGN(const bool is_cxx, takes_c_for_cxx(requester, gcc));
    spec.is_c = !is_cxx;
  }
  STOKER_ASSIGN(spec.flags, processor_flags(requester, gcc, command));
  append(spec.flags, command.flags);

  SourcePlanner planner(requester, gcc, cxx);
  if (!command.source.empty()) {
    std::vector<std::string> preprocessor{gcc.driver};
    append(preprocessor, command.machine_flags);
    append(preprocessor, command.flags);
    append(preprocessor, planner.search_flags());
    append(preprocessor, {"-x", spec.is_c ? "c" : "c++"});
    if (planner.has_predefining_header()) {
      auto& forced = cxx.command.forced_includes;
      forced.insert(forced.begin(), kPredefiningHeader);
    }
    STOKER_TRY(planner.add_source(std::move(preprocessor), false));
  }
  if (command.links) {
    STOKER_TRY(plan_link(requester, gcc, command, cxx.plan));
  }
  STOKER_TRY(planner.finish());
  return cxx;
}

}  // namespace

Result<CxxPlan> plan_cxx(const Requester& requester, const std::vector<std::string>& compiler,
                         std::span<const std::string> arguments) {
  return is_nvcc(compiler) ? plan_nvcc(requester, compiler.front(), arguments)
                           : plan_gcc_or_clang(requester, compiler, arguments);
}

Result<CxxPlan> plan_cxx(const Requester& requester, std::span<const std::string> arguments) {
  STOKER_ASSIGN(const auto compiler, real_compiler(requester));
  return plan_cxx(requester, compiler, arguments);
}

}  // namespace stoker::compile
