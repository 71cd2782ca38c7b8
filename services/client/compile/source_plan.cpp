#include "services/client/compile/source_plan.h"

#include <algorithm>

#include "services/contracts/compile/depfile.h"
#include "services/contracts/compile/gcc_installation.h"
#include "services/contracts/compile/normal_path.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

std::vector<std::string> without_standard_directories(const Installation& gcc) {
  if (is_clang(gcc)) {
    return {"-nostdinc"};
  }
  return {"-nostdinc", "-fno-canonical-system-headers"};
}

bool any_flag_has(const CxxCommand& command, std::string_view text) {
  return std::ranges::any_of(
      command.flags, [&](const std::string& flag) { return flag.find(text) != std::string::npos; });
}

/// Whether the compiler may assume a C library. The last flag that says so or not decides.
bool is_hosted(const CxxCommand& command) {
  bool hosted = true;
  for (const std::string& flag : command.flags) {
    const std::string name = flag.substr(flag.starts_with("-Xcompiler=") ? flag.find('=') + 1 : 0);
    if (name == "-ffreestanding" || name == "-fno-hosted") {
      hosted = false;
    } else if (name == "-fhosted" || name == "-fno-freestanding") {
      hosted = true;
    }
  }
  return hosted;
}

}  // namespace

std::string CxxPlan::depfile() const {
  std::vector<std::string> files{command.source};
  for (const auto& [place, digest] : command.depfile.system_headers ? plan.headers : user_headers) {
    std::string path = requester_path(place, plan.moved_folders);
    if (!place.ends_with('/') && path != command.source) {
      files.push_back(std::move(path));
    }
  }
  return format_depfile(command.depfile.targets, files, command.depfile.phony_targets);
}

Status check_gcc_command(const Requester& requester, const CxxCommand& command) {
  for (const char* name :
       {"GCC_EXEC_PREFIX", "COMPILER_PATH", "GCC_COMPARE_DEBUG", "DEPENDENCIES_OUTPUT",
        "SUNPRO_DEPENDENCIES", "LD_RUN_PATH", "GNUTARGET", "LDEMULATION"}) {
    if (!requester.variable(name).empty()) {
      return fail(Code::kUnsupported, "{} is set", name);
    }
  }
  // The pool names this header with -include, which looks in more places than GCC would for it.
  std::vector<Path> searched_by_mistake{"."};
  for (const auto& [flag, path] : command.include_directories) {
    if (flag == "-iquote") {
      searched_by_mistake.emplace_back(path);
    }
  }
  for (const Path& folder : searched_by_mistake) {
    if (FileStamp::of(requester.directory / folder / kPredefiningHeader).is_file()) {
      return fail(Code::kUnsupported, "{} has a {} of its own", folder, kPredefiningHeader);
    }
  }
  const FileStamp output = FileStamp::of(requester.directory / command.output);
  for (const LinkItem& item : command.link) {
    if (output.same_file(FileStamp::of(requester.directory / item.text))) {
      return fail(Code::kUnsupported, "its output is one of its inputs");
    }
  }
  return {};
}

SourcePlanner::SourcePlanner(const Requester& requester, const Installation& gcc, CxxPlan& cxx)
    : requester_(requester), gcc_(gcc), cxx_(cxx) {
  cxx_.plan.directory = query_.directory = requester.directory;
  query_.merges_equal_files = is_clang(gcc);
  if (!cxx.command.source.empty()) {
    find_search_directories();
  }
}

void SourcePlanner::find_search_directories() {
  const bool is_c = cxx_.plan.spec.is_c;
  directories_ = cxx_.command.include_directories;
  for (const auto& [variable, flag] :
       {std::pair{"CPATH", "-I"},
        std::pair{is_c ? "C_INCLUDE_PATH" : "CPLUS_INCLUDE_PATH", "-isystem"}}) {
    const std::string value = requester_.variable(variable);
    for (const std::string_view path : split(value, ':')) {
      directories_.push_back({flag, std::string(path)});
    }
  }
  query_.standard_directories = is_c ? gcc_.other_include_directories : gcc_.include_directories;
  for (const std::string& path : query_.standard_directories) {
    directories_.push_back({"-isystem", path});
  }

  // GCC ignores a directory that it already has under another name, such as a symbolic link. The
  // build's tree has no links, so give such directories one name, for GCC to do the same there.
  std::vector<std::pair<FileStamp, std::string>> seen;
  for (IncludeDirectory& directory : directories_) {
    directory.path = normalise(requester_.directory, directory.path);
    const FileStamp stamp = FileStamp::of(requester_.directory / directory.path);
    for (const auto& [earlier, path] : seen) {
      if (earlier.same_file(stamp)) {
        directory.path = path;
      }
    }
    seen.emplace_back(stamp, directory.path);
  }
}

std::vector<std::string> SourcePlanner::search_flags() const {
  std::vector<std::string> flags = without_standard_directories(gcc_);
  for (const auto& [flag, path] : directories_) {
    append(flags, {flag, path});
  }
  return flags;
}

bool SourcePlanner::has_predefining_header() const {
  return !is_clang(gcc_) && is_hosted(cxx_.command) &&
         std::ranges::any_of(gcc_.include_directories, [](const Path& directory) {
           return FileStamp::of(directory / kPredefiningHeader).is_file();
         });
}

bool SourcePlanner::needs_real_debug_paths() const {
  const std::size_t longest =
      std::max(requester_.directory.native().size(), source_folder().size());
  return cxx_.command.debug_info &&
         (cxx_.command.compresses_debug_info || longest > kPlaceholderSize);
}

void SourcePlanner::mark_as_toolkits(const std::string& directory) {
  const FileStamp stamp = FileStamp::of(directory);
  for (const auto& [flag, path] : directories_) {
    if (stamp.same_file(FileStamp::of(requester_.directory / path))) {
      query_.self_contained.push_back(path);
      query_.standard_directories.push_back(path);
      return;
    }
  }
}

Status SourcePlanner::add_source(std::vector<std::string> preprocessor, bool in_place) {
  const CxxCommand& command = cxx_.command;
  BuildPlan& plan = cxx_.plan;
  append(plan.spec.flags, without_standard_directories(gcc_));
  for (const auto& [flag, path] : directories_) {
    STOKER_TRY(plan.add_include_directory(flag, path, query_));
  }
  for (const std::string& name : command.forced_includes) {
    STOKER_TRY(plan.add_forced_include(name, query_));
    append(preprocessor, {"-include", name});
  }
  STOKER_ASSIGN(const Directives directives, plan.add_source(command.source, query_, !in_place));
  append(preprocessor, {"-M", "-MT", "x", "-w", normalise(requester_.directory, command.source)});
  query_.preprocess = [this, preprocessor]() -> Result<std::vector<std::string>> {
    STOKER_ASSIGN(const std::string rule,
                  query_program(requester_.launcher,
                                {.arguments = preprocessor,
                                 .environment = Environment{{"PATH", gcc_.name.search_path}},
                                 .directory = requester_.directory}));
    return parse_depfile(rule);
  };
  if (command.depfile.wanted && !command.depfile.system_headers) {
    STOKER_TRY(find_user_headers());
  }
  return choose_paths(directives, in_place);
}

/// Puts into the spec those of the requester's paths that the output cannot do without.
Status SourcePlanner::choose_paths(const Directives& directives, bool in_place) {
  const CxxCommand& command = cxx_.command;
  BuildSpec& spec = cxx_.plan.spec;
  if (in_place || needs_real_debug_paths()) {
    spec.working_directory = requester_.directory;
  }
  query_.moves_folders = spec.working_directory.empty() && !directives.names_own_path &&
                         !any_flag_has(command, "__FILE__");
  if (!query_.moves_folders && spec.has_inline_source()) {
    spec.source_directory = cxx_.plan.source_prefix;
  }
  if (!in_place &&
      (spec.source_directory + spec.working_directory).find('=') != std::string::npos) {
    return fail(Code::kUnsupported, "GCC cannot map a path with \"=\" in it");
  }
  return {};
}

/// -MMD leaves out system headers. What makes a system header is the search directory that it is
/// found through, and not its own path. So this searches again without the system's directories.
Status SourcePlanner::find_user_headers() {
  HeaderQuery query = query_;
  query.search_directories.clear();
  for (const auto& [flag, path] : directories_) {
    if (flag != "-isystem" && flag != "-idirafter") {
      query.search_directories.push_back(path);
    }
  }
  STOKER_ASSIGN(const HeaderClosure closure, header_closure(query, requester_.memo));
  STOKER_ASSIGN(cxx_.user_headers, unpack_manifest(closure.packed_manifest));
  return {};
}

std::string SourcePlanner::source_folder() const {
  return normalise("/", (requester_.directory / cxx_.command.source).parent_path());
}

Status SourcePlanner::finish() {
  BuildPlan& plan = cxx_.plan;
  STOKER_TRY(plan.finish(query_, requester_.memo));
  if (cxx_.command.debug_info && !cxx_.command.source.empty() &&
      plan.spec.working_directory.empty()) {
    plan.debug_folders[kWorkingFolder] = requester_.directory;
    plan.debug_folders[kSourceFolder] = source_folder();
    for (std::size_t number = 0; number < plan.moved_folders.size(); ++number) {
      plan.debug_folders[kFirstMovedFolder + number] = plan.moved_folders[number];
    }
  }
  if (!plan.debug_folders.empty()) {
    // Some assemblers and linkers compress debug information unless they are told not to.
    plan.spec.flags.emplace_back("-gz=none");
  }
  return {};
}

}  // namespace stoker::compile
