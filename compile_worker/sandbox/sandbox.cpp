#include "compile_worker/sandbox/sandbox.h"

#include <algorithm>
#include <set>

#include "common/text.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

/// Adds the options that mount these directories read-only at their own paths. Any `site-packages`
/// in them is hidden: Python's library may hold the user's packages, which the cache key does not
/// cover.
void show_in_place(const std::vector<std::string>& directories, std::vector<std::string>& options) {
  std::vector<std::string> seal;
  std::error_code ignored;
  for (const std::string& directory : directories) {
    append(options, {"--ro-bind", directory, directory});
    if (const std::string packages = directory + "/site-packages";
        std::filesystem::is_directory(std::filesystem::symlink_status(packages, ignored))) {
      append(options, {"--tmpfs", packages});
      append(seal, {"--remount-ro", packages});
    }
  }
  append(options, seal);
}

}  // namespace

std::vector<std::string> Sandbox::preamble() const {
  return {bubblewrap_, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"};
}

Result<Sandbox> Sandbox::confined(Launcher& launcher) {
  STOKER_ASSIGN(const Path program,
                find_program("bwrap", environment_variable("PATH").value_or("/usr/bin")));
  Sandbox sandbox(program);
  Command trial{.arguments = sandbox.preamble()};
  append(trial.arguments, {"--ro-bind", "/", "/", "/bin/true"});
  STOKER_ASSIGN(const Output output, capture(launcher, trial, Deadline::after(20s)));
  if (!output.status.success()) {
    return fail(Code::kUnsupported, "{}", trim(output.err));
  }
  return sandbox;
}

Result<TemporaryDirectory> Sandbox::make_root(const Installation& toolchain,
                                              const Path& parent) const {
  STOKER_ASSIGN(auto root, TemporaryDirectory::create(parent));
  if (!is_confined()) {
    return root;
  }
  STOKER_TRY(root.write("dev/null", ""));
  STOKER_TRY(local_file_system().make_directories(root.path() / "job"));
  for (const Path directory : toolchain.directories) {
    STOKER_TRY(local_file_system().make_directories(root.path() / directory.relative_path()));
  }
  for (const Path file : toolchain.files) {
    // A compiler finds its files by paths that contain "..", and every directory along such a path
    // must exist for it to resolve.
    Path copy = "/";
    for (const Path& step : file.relative_path()) {
      STOKER_TRY(local_file_system().make_directories(root.path() / copy.relative_path()));
      copy = (copy / step).lexically_normal();
    }
    std::error_code error;
    std::filesystem::copy_file(file, root.path() / copy.relative_path(),
                               std::filesystem::copy_options::skip_existing, error);
    if (error) {
      return system_error(error.value(), fmt::format("cannot copy {}", file));
    }
  }
  return root;
}

bool Sandbox::is_complete(const Path& root, const Installation& toolchain) const {
  const auto is_there = [&](const std::string& file) {
    return FileStamp::of(root.native() + file).mode != 0;
  };
  return !is_confined() || (is_there("/job") && is_there("/dev/null") &&
                            std::ranges::all_of(toolchain.directories, is_there) &&
                            std::ranges::all_of(toolchain.files, is_there));
}

Result<Command> Sandbox::wrap(const SandboxView& view,
                              const std::vector<std::string>& arguments) const {
  Command command{.directory = view.directory};
  Environment environment = view.variables;
  environment["PATH"] = view.toolchain.name.search_path;
  if (is_confined()) {
    command.arguments = preamble();
    append(command.arguments, {"--ro-bind", view.root, "/", "--dev-bind", "/dev/null", "/dev/null",
                               "--bind", view.directory, "/job", "--chdir", view.start});
    for (const auto& [name, path] : view.inputs) {
      append(command.arguments, {"--ro-bind", path, "/job/" + name});
    }
    show_in_place(view.toolchain.directories, command.arguments);
    // The root has no ld.so.cache, so the loader must be told where the libraries are.
    std::set<std::string> libraries;
    for (const Path file : view.toolchain.files) {
      if (file.filename().native().find(".so") != std::string::npos) {
        libraries.insert(file.parent_path());
      }
    }
    append(command.arguments,
           {"--setenv", "LD_LIBRARY_PATH", join({libraries.begin(), libraries.end()}, ":"), "--"});
  } else {
    for (const auto& [name, path] : view.inputs) {
      std::error_code error;
      std::filesystem::create_directory_symlink(path, view.directory / name, error);
      if (error) {
        return system_error(error.value(), fmt::format("cannot link to {}", path));
      }
    }
  }
  append(command.arguments, arguments);
  command.environment = std::move(environment);
  return command;
}

}  // namespace stoker::compile
