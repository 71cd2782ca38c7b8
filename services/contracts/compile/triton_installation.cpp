#include "services/contracts/compile/triton_installation.h"

#include <algorithm>
#include <set>

#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

Status hash_file(const Path& file, FileDependencies& dependencies, Hasher& hasher) {
  STOKER_ASSIGN(const Digest digest, dependencies.watch_and_digest(file));
  hasher.field(digest);
  return {};
}

Result<Digest> hash_installation(const TritonPaths& paths, FileDependencies& dependencies) {
  std::set<Path> code;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator entry(paths.package, error), end;
       !error && entry != end; entry.increment(error)) {
    if (entry->path().extension() == ".py" || entry->path().filename() == "libtriton.so") {
      code.insert(entry->path());
    }
  }
  if (error) {
    return system_error(error.value(), paths.package);
  }
  Hasher hasher;
  STOKER_TRY(hash_file(paths.worker, dependencies, hasher));
  STOKER_TRY(hash_file(paths.ptxas, dependencies, hasher));
  for (const Path& file : code) {
    hasher.field(file.lexically_relative(paths.package).native());
    STOKER_TRY(hash_file(file, dependencies, hasher));
  }
  return hasher.finish();
}

/// Finds the files that a worker needs in the sandbox. It starts one, which prints the directory of
/// Python's standard library, while the loader reports each shared library that it opens.
Status find_files(Launcher& launcher, const TritonPaths& paths, Installation& triton) {
  Command command{.arguments = paths.command(), .environment = Environment{{"LD_DEBUG", "libs"}}};
  command.arguments.emplace_back("--survey");
  STOKER_ASSIGN(const std::string report, query_program(launcher, std::move(command)));
  const std::vector<std::string_view> lines = split(report, '\n');
  if (lines.empty() || !lines.front().starts_with('/')) {
    return fail(Code::kUnsupported, "{} does not say where its library is", paths.python);
  }
  triton.directories = {std::string(lines.front()), paths.package};

  std::set<std::string> files{paths.python, paths.worker, paths.ptxas};
  constexpr std::string_view kLoaded = "calling init: /";
  for (const std::string_view line : lines) {
    if (const std::size_t at = line.find(kLoaded); at != std::string_view::npos) {
      files.emplace(line.substr(at + kLoaded.size() - 1));
    }
  }
  for (const std::string& program : {paths.python, paths.ptxas}) {
    STOKER_ASSIGN(const auto libraries, libraries_of(launcher, program));
    files.insert(libraries.begin(), libraries.end());
  }
  std::ranges::copy_if(files, std::back_inserter(triton.files), [&](const Path& file) {
    return std::ranges::none_of(triton.directories, [&](const std::string& directory) {
      return file.lexically_normal().native().starts_with(directory + '/');
    });
  });
  return {};
}

}  // namespace

Result<TritonPaths> TritonPaths::of(const ToolchainName& name) {
  if (name.components.size() != 3) {
    return fail(Code::kInvalidArgument, "a Triton toolchain has three components");
  }
  return TritonPaths{name.program, name.components[0], name.components[1], name.components[2]};
}

std::vector<std::string> TritonPaths::command() const {
  return {python, "-I", "-S", "-B", worker, package, ptxas};
}

Result<Installation> identify_triton(Launcher& launcher, const Memo& memo,
                                     const TritonPaths& paths) {
  Installation triton;
  triton.name = {.kind = "triton",
                 .digest = {},
                 .program = paths.python,
                 .search_path = "",
                 .components = {paths.worker, paths.package, paths.ptxas}};
  triton.driver = paths.python;
  return memoize_installation(
      memo, triton, [&](Installation& found, FileDependencies& dependencies) -> Status {
        dependencies.watch(paths.python);
        STOKER_TRY(find_files(launcher, paths, found));
        STOKER_ASSIGN(found.name.digest, hash_installation(paths, dependencies));
        return {};
      });
}

}  // namespace stoker::compile
