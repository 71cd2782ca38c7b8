#include "compile_worker/toolchains/gcc_arguments.h"

#include <algorithm>
#include <ranges>

#include "services/contracts/compile/debug_folders.h"
#include "services/contracts/compile/depfile.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {

std::vector<std::string> forbid_time_macro(std::string_view macro) {
  return {"-Wno-builtin-macro-redefined", fmt::format("-U{}", macro),
          fmt::format("-D{}=__TIMESTAMP__##+", macro)};
}

std::vector<std::string> path_maps(const BuildSpec& spec, const Workspace& workspace) {
  std::vector<std::string> flags;
  const auto map = [&](std::string_view use, std::string_view inner, std::string_view outer) {
    flags.push_back(fmt::format("-f{}-prefix-map={}={}", use, inner, outer));
  };
  // GCC uses the last mapping that matches, so the most specific ones go last.
  const auto prefixes = path_prefixes();
  for (const auto& [inner, outer] : prefixes | std::views::reverse) {
    map("file", inner, outer);
  }
  for (std::size_t number = 0; number < spec.moved_folders; ++number) {
    const std::string inner = fmt::format("{}/{}", kHeaderDirectory, moved_folder(number));
    map("macro", inner, "");
    map("debug", inner, folder_placeholder(kFirstMovedFolder + number) + '/');
  }
  const bool real = !spec.working_directory.empty();
  const std::string source = fmt::format("{}/", kSourceDirectory);
  map("macro", source, spec.source_directory);
  map("debug", source, real ? spec.source_directory : folder_placeholder(kSourceFolder) + '/');
  map("debug", workspace.inner_directory().native(),
      real ? spec.working_directory : folder_placeholder(kWorkingFolder));
  return flags;
}

std::vector<std::string> forced_includes(const BuildSpec& spec) {
  std::vector<std::string> arguments;
  for (const std::string& header : spec.forced_includes) {
    append(arguments, {"-include", header});
  }
  return arguments;
}

std::vector<std::string> inputs_and_output(const BuildSpec& spec) {
  const std::vector<std::string> source{"-x", spec.is_c ? "c" : "c++", spec.source_path};
  std::vector<std::string> arguments;
  if (spec.link_arguments.empty()) {
    arguments = {"-c"};
    append(arguments, source);
  }
  for (const std::string& word : spec.link_arguments) {
    if (word.empty()) {
      append(arguments, source);
    } else if (word.starts_with('-')) {
      arguments.push_back(word);
    } else {
      append(arguments, {"-x", "none", word});
    }
  }
  append(arguments, {"-o", "output"});
  return arguments;
}

Status check_files_read(const Workspace& workspace, const char* dependency_file) {
  STOKER_ASSIGN(const std::string rule, workspace.read(dependency_file));
  for (const Path file : parse_depfile(rule)) {
    // A header may climb within the tree of headers, but nothing else has a reason to.
    const bool is_header = file.lexically_normal().native().starts_with(kHeaderDirectory);
    if (file.is_absolute() || (!is_header && std::ranges::count(file, Path("..")) != 0)) {
      return fail(Code::kUnsupported, "it reads {}, which is not among its inputs", file);
    }
  }
  return {};
}

}  // namespace stoker::compile
