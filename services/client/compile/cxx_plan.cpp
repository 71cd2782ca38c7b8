#include "services/client/compile/cxx_plan.h"

#include <algorithm>

#include "services/client/compile/link_plan.h"
#include "services/contracts/compile/depfile.h"
#include "services/contracts/compile/gcc_installation.h"
#include "services/contracts/compile/normal_path.h"
#include "services/contracts/compile/real_compiler.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

/// These variables change what GCC runs, reads or writes in ways that the cache key does not cover.
Status check_environment(const Requester& requester) {
  for (const char* name :
       {"GCC_EXEC_PREFIX", "COMPILER_PATH", "GCC_COMPARE_DEBUG", "DEPENDENCIES_OUTPUT",
        "SUNPRO_DEPENDENCIES", "LD_RUN_PATH", "GNUTARGET", "LDEMULATION"}) {
    if (!requester.variable(name).empty()) {
      return fail(Code::kUnsupported, "{} is set", name);
    }
  }
  return {};
}

/// Returns every directory that GCC would search for headers: the command's, the environment's and
/// its own. The build gets them all as explicit flags.
std::vector<IncludeDirectory> search_directories(const Requester& requester,
                                                 const Installation& gcc,
                                                 const CxxCommand& command) {
  std::vector<IncludeDirectory> directories = command.include_directories;
  for (const auto& [variable, flag] :
       {std::pair{"CPATH", "-I"}, std::pair{"CPLUS_INCLUDE_PATH", "-isystem"}}) {
    const std::string value = requester.variable(variable);
    for (const std::string_view path : split(value, ':')) {
      directories.push_back({flag, std::string(path)});
    }
  }
  for (const std::string& path : gcc.include_directories) {
    directories.push_back({"-isystem", path});
  }

  // GCC ignores a directory that it already has under another name, such as a symbolic link. The
  // build's tree has no links, so give such directories one name, for GCC to do the same there.
  std::vector<std::pair<FileStamp, std::string>> seen;
  for (IncludeDirectory& directory : directories) {
    directory.path = normalise(requester.directory, directory.path);
    const FileStamp stamp = FileStamp::of(requester.directory / directory.path);
    for (const auto& [earlier, path] : seen) {
      if (earlier.same_file(stamp)) {
        directory.path = path;
      }
    }
    seen.emplace_back(stamp, directory.path);
  }
  return directories;
}

/// Runs the real preprocessor, and returns the files that it read.
Result<std::vector<std::string>> preprocess(const Requester& requester, const Installation& gcc,
                                            const CxxCommand& command,
                                            const std::vector<IncludeDirectory>& directories) {
  std::vector<std::string> arguments{
      gcc.driver, "-M", "-MT", "x", "-w", "-nostdinc", "-fno-canonical-system-headers"};
  append(arguments, command.machine_flags);
  append(arguments, command.flags);
  for (const auto& [flag, path] : directories) {
    append(arguments, {flag, path});
  }
  for (const std::string& name : command.forced_includes) {
    append(arguments, {"-include", name});
  }
  append(arguments, {"-x", "c++", normalise(requester.directory, command.source)});
  STOKER_ASSIGN(const std::string rule,
                query_program(requester.launcher, {.arguments = std::move(arguments),
                                                   .environment = Environment{},
                                                   .directory = requester.directory}));
  return parse_depfile(rule);
}

/// Returns the headers that -MMD could list, which leaves out system headers. What makes a system
/// header is the search directory that it is found through, and not its own path. So this searches
/// again without the system's directories.
Result<InputManifest> user_headers(HeaderQuery query,
                                   const std::vector<IncludeDirectory>& directories,
                                   const Memo& memo) {
  query.search_directories.clear();
  for (const auto& [flag, path] : directories) {
    if (flag != "-isystem" && flag != "-idirafter") {
      query.search_directories.push_back(path);
    }
  }
  STOKER_ASSIGN(const std::string packed, header_closure(query, memo));
  return unpack_manifest(packed);
}

Status plan_source(const Requester& requester, const Installation& gcc, CxxPlan& cxx,
                   HeaderQuery& query) {
  CxxCommand& command = cxx.command;
  BuildSpec& spec = cxx.plan.spec;
  const auto directories = search_directories(requester, gcc, command);
  append(spec.flags, {"-nostdinc", "-fno-canonical-system-headers"});
  for (const auto& [flag, path] : directories) {
    STOKER_TRY(cxx.plan.add_include_directory(flag, path, query));
  }
  // GCC includes stdc-predef.h implicitly, but not under the -nostdinc that was just added.
  if (std::ranges::count(command.flags, "-ffreestanding") == 0 &&
      std::ranges::any_of(gcc.include_directories, [](const std::string& directory) {
        return FileStamp::of(directory + "/stdc-predef.h").is_file();
      })) {
    command.forced_includes.insert(command.forced_includes.begin(), "stdc-predef.h");
  }
  for (const std::string& name : command.forced_includes) {
    STOKER_TRY(cxx.plan.add_forced_include(name, query));
  }
  STOKER_ASSIGN(const Directives directives, cxx.plan.add_source(command.source, query));
  if (spec.has_inline_source() && (directives.names_own_path || command.full_debug_info)) {
    spec.source_directory = cxx.plan.source_prefix;
  }
  if (command.full_debug_info) {
    spec.working_directory = requester.directory;
  }
  if ((spec.source_directory + spec.working_directory).find('=') != std::string::npos) {
    return fail(Code::kUnsupported, "GCC cannot map a path with \"=\" in it");
  }
  query.preprocess = [&, directories] { return preprocess(requester, gcc, command, directories); };
  if (command.depfile.wanted && !command.depfile.system_headers) {
    STOKER_ASSIGN(cxx.dependencies, user_headers(query, directories, requester.memo));
  }
  return {};
}

}  // namespace

Result<CxxPlan> plan_cxx(const Requester& requester, std::span<const std::string> arguments) {
  CxxPlan cxx;
  STOKER_ASSIGN(cxx.command, parse_cxx_command(arguments));
  STOKER_TRY(check_environment(requester));
  const FileStamp output = FileStamp::of(requester.directory / cxx.command.output);
  for (const LinkItem& item : cxx.command.link) {
    if (output.same_file(FileStamp::of(requester.directory / item.text))) {
      return fail(Code::kUnsupported, "its output is one of its inputs");
    }
  }
  STOKER_ASSIGN(const Installation gcc, find_gcc(requester, arguments));
  BuildPlan& plan = cxx.plan;
  plan.directory = requester.directory;
  plan.spec.toolchain = gcc.name;
  STOKER_ASSIGN(plan.spec.flags, resolve_native(requester, gcc, cxx.command.machine_flags));
  append(plan.spec.flags, cxx.command.flags);

  HeaderQuery query;
  query.directory = requester.directory;
  if (!cxx.command.source.empty()) {
    STOKER_TRY(plan_source(requester, gcc, cxx, query));
  }
  if (cxx.command.links) {
    STOKER_TRY(plan_link(requester, gcc, cxx.command, plan));
  }
  STOKER_TRY(plan.finish(query, requester.memo));
  if (cxx.command.depfile.wanted && cxx.command.depfile.system_headers) {
    cxx.dependencies = plan.headers;
  }
  return cxx;
}

std::string CxxPlan::depfile() const {
  std::vector<std::string> files{command.source};
  for (const auto& [place, digest] : dependencies) {
    std::string path = requester_path(place);
    if (!place.ends_with('/') && path != command.source) {
      files.push_back(std::move(path));
    }
  }
  return format_depfile(command.depfile.targets, files, command.depfile.phony_targets);
}

}  // namespace stoker::compile
