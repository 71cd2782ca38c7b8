#include "services/client/compile/nvrtc_plan.h"

#include <algorithm>
#include <optional>

#include "services/contracts/compile/normal_path.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

/// Returns the option's value if `flag` starts with its short or its long spelling.
std::optional<std::string> value_of(const std::string& flag, std::string_view brief,
                                    std::string_view full) {
  for (const std::string_view start : {full, brief}) {
    if (flag.starts_with(start)) {
      return flag.substr(start.size());
    }
  }
  return std::nullopt;
}

/// Whether an option may read or write files of its own, or depend on the time.
bool touches_other_files(std::string_view flag) {
  if (flag.starts_with("--name=")) {
    return false;
  }
  if (auto macro = value_of(std::string(flag), "-D", "--define-macro=")) {
    return !is_cacheable_macro(*macro);
  }
  return !flag.starts_with('-') ||
         std::ranges::any_of(
             std::initializer_list<std::string_view>{"/", "pch", "time", "include", "options-file"},
             [&](auto part) { return flag.find(part) != std::string_view::npos; });
}

}  // namespace

std::vector<std::string> nvrtc_flags(const Installation& nvrtc, const BuildRequest& request) {
  std::vector<std::string> flags;
  for (const std::string_view target : split(request.target, ',')) {
    flags.push_back(fmt::format("--target={}", target));
  }
  for (const std::string& name : request.name_expressions) {
    flags.push_back("--name=" + name);
  }
  for (const std::string& option : request.options) {
    if (flags.back() == "-I" || flags.back() == "-D" || flags.back() == "-U") {
      flags.back() += option;
    } else {
      flags.push_back(option);
    }
  }
  for (const std::string& directory : nvrtc.include_directories) {
    flags.push_back("-I" + directory);
  }
  return flags;
}

Result<BuildPlan> plan_nvrtc(const Requester& requester, const Installation& nvrtc,
                             const std::vector<std::string>& flags, const std::string& source) {
  BuildPlan plan;
  plan.directory = requester.directory;
  plan.spec.toolchain = nvrtc.name;
  HeaderQuery query;
  query.directory = requester.directory;
  query.self_contained = nvrtc.include_directories;
  for (const std::string& flag : flags) {
    if (const auto directory = value_of(flag, "-I", "--include-path=")) {
      STOKER_TRY(
          plan.add_include_directory("-I", normalise(requester.directory, *directory), query));
    } else if (touches_other_files(flag)) {
      return fail(Code::kUnsupported, "the option {}", flag);
    } else {
      plan.spec.flags.push_back(flag);
    }
  }
  STOKER_TRY(plan.add_source(source, query));
  STOKER_TRY(plan.finish(query, requester.memo));
  return plan;
}

}  // namespace stoker::compile
