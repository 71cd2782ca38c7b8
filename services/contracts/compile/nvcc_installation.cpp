#include "services/contracts/compile/nvcc_installation.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <set>

#include "common/text.h"
#include "services/contracts/compile/gcc_installation.h"
#include "services/contracts/compile/normal_path.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

/// Returns the variables that nvcc's profile sets, which a dry run lists before its commands.
Result<Environment> profile_variables(Launcher& launcher, const Installation& nvcc) {
  STOKER_ASSIGN(
      const std::string plan,
      query_program(launcher,
                    {.arguments = {nvcc.driver, "--dryrun", "-ccbin", nvcc.name.components.at(0),
                                   "-x", "cu", "-c", "/dev/null", "-o", "/dev/null"},
                     .environment = Environment{{"PATH", nvcc.name.search_path}}}));
  Environment variables;
  for (const std::string_view line : split(plan, '\n')) {
    if (const std::size_t equals = line.find('=');
        line.starts_with("#$ ") && equals < line.find(' ', 3)) {
      variables[std::string(line.substr(3, equals - 3))] = trim(line.substr(equals + 1));
    }
  }
  return variables;
}

/// Returns the directories in a setting such as `"-I/a" "-I/b"` or `"-isystem" "/a"`.
Result<std::vector<std::string>> directories_in(const std::string& setting, std::string_view flag) {
  std::vector<std::string> directories;
  for (std::string_view word : split(setting, '"')) {
    word = trim(word);
    word.remove_prefix(word.starts_with(flag) ? flag.size() : 0);
    if (word.starts_with('/') && word.find(" -") == std::string_view::npos) {
      directories.push_back(normalise("/", std::string(word)));
    } else if (!word.empty()) {
      return fail(Code::kUnsupported, "nvcc's profile has the headers {}", setting);
    }
  }
  return directories;
}

Status inspect_nvcc(Launcher& launcher, const Installation& gcc, Installation& nvcc,
                    FileDependencies& dependencies) {
  const Path folder = Path(nvcc.driver).parent_path();
  dependencies.watch(folder);
  std::set<std::string> files{folder / "nvcc.profile"};
  STOKER_TRY(add_program_files(launcher, nvcc.driver, files));
  // nvcc runs each of its passes through the shell.
  STOKER_TRY(add_program_files(launcher, "/bin/sh", files));
  STOKER_ASSIGN(Environment profile, profile_variables(launcher, nvcc));
  for (const std::string name : {"cicc", "cudafe++", "ptxas", "fatbinary"}) {
    const bool has_own_path = name == "cicc" && profile.contains("CICC_PATH");
    STOKER_ASSIGN(const Path program,
                  find_program(name, profile[has_own_path ? "CICC_PATH" : "PATH"]));
    STOKER_TRY(add_program_files(launcher, program, files));
  }
  const Path libdevice = profile["NVVMIR_LIBRARY_DIR"];
  dependencies.watch(libdevice);
  STOKER_ASSIGN(const auto names, local_file_system().list(libdevice));
  for (const std::string& name : names) {
    files.insert(libdevice / name);
  }
  // nvcc first tries its host compiler with no flags, which fails if it can find no header at all.
  for (const Path directory : gcc.include_directories) {
    if (const Path header = directory / kPredefiningHeader; dependencies.watch(header).is_file()) {
      files.insert(header);
    }
  }
  STOKER_ASSIGN(nvcc.include_directories, directories_in(profile["INCLUDES"], "-I"));
  STOKER_ASSIGN(nvcc.other_include_directories,
                directories_in(profile["SYSTEM_INCLUDES"], "-isystem"));
  return set_files(nvcc, files, dependencies);
}

/// Returns the program that a script hands its arguments to, if that is all that it does.
std::optional<Path> forwarded_to(std::string_view script) {
  constexpr std::string_view kStart = "exec /";
  constexpr std::string_view kEnd = "/nvcc \"$@\"";
  std::vector<std::string_view> lines = split(script, '\n');
  std::erase_if(lines, [](auto line) { return trim(line).empty() || line.starts_with('#'); });
  if (!script.starts_with("#!/bin/sh\n") || lines.size() != 1 || !lines[0].starts_with(kStart) ||
      !lines[0].ends_with(kEnd)) {
    return std::nullopt;
  }
  const std::string_view command = lines[0].substr(0, lines[0].rfind(' '));
  const std::string_view program = command.substr(command.find('/'));
  if (program.find_first_of(" \t\"'`$\\*?[;&|<>()") != std::string_view::npos) {
    return std::nullopt;
  }
  return program;
}

}  // namespace

Result<Path> find_nvcc(const Path& program) {
  Path nvcc = program;
  if (FileStamp::of(program).size <= kibibytes(4).count) {
    STOKER_ASSIGN(const std::string script, read_file(local_file_system(), program, kibibytes(4)));
    nvcc = forwarded_to(script).value_or(program);
  }
  // nvcc looks for its profile beside the name that it is run by, even if that is a link.
  std::error_code error;
  const Path folder = std::filesystem::canonical(nvcc.parent_path(), error);
  if (error) {
    return system_error(error.value(), nvcc.native());
  }
  return folder / nvcc.filename();
}

Result<Installation> identify_nvcc(Launcher& launcher, const Memo& memo, const std::string& program,
                                   const Installation& gcc) {
  Installation wanted;
  wanted.name = {.kind = "nvcc",
                 .digest = {},
                 .program = program,
                 .search_path = gcc.name.search_path,
                 .components = {gcc.driver}};
  wanted.driver = program;
  STOKER_ASSIGN(
      Installation nvcc,
      memoize_installation(memo, wanted,
                           std::bind_front(inspect_nvcc, std::ref(launcher), std::cref(gcc))));
  nvcc.name.digest = Hasher().field(nvcc.name.digest).field(gcc.name.digest).finish();
  append(nvcc.files, gcc.files);
  return nvcc;
}

}  // namespace stoker::compile
