#pragma once

#include <algorithm>
#include <map>
#include <stop_token>
#include <string>
#include <vector>

#include "compile_worker/sandbox/sandbox.h"
#include "services/contracts/compile/run_compiler.h"

namespace stoker::compile {

/// The limits on one run of a compiler.
struct BuildLimits {
  Duration time = 30min;
  /// The address space of each of its processes.
  Bytes memory;
  /// The size of each file that it writes.
  Bytes output = gibibytes(1);

  /// The most that it may print.
  Bytes log() const { return std::min(output, mebibytes(8)); }
  bool operator==(const BuildLimits&) const = default;
};

/// What all the workspaces of a pool share: the means to start and confine compilers, and the
/// directory under which workspaces are made.
struct WorkspaceContext {
  Launcher& launcher;
  Sandbox sandbox;
  Path scratch;
};

/// Returns the log of a compiler that succeeded. Otherwise the error's code says what to do next:
/// - `CompileError`: the source is wrong, or the build passed a limit that the message names.
///   Report it.
/// - `Unavailable`: something killed the compiler. Try again.
/// - Any other: the sandbox or the pool may be at fault. Have the client build it.
Result<std::string> interpret_run(Result<CompilerRun> run, const BuildLimits& limits);

/// Whether an error from `interpret_run` blames the source, as opposed to a limit or the pool.
bool rejects_source(const Error& error);

/// A fresh directory in which a compiler runs, inside the sandbox. It is removed with this object.
/// Not thread-safe.
class Workspace {
 public:
  /// `root` is from `Sandbox::make_root`. `workspace_context` and `toolchain` must outlive the
  /// result.
  static Result<Workspace> create(const WorkspaceContext& workspace_context,
                                  const Installation& toolchain, const Path& root);

  const TemporaryDirectory& directory() const { return directory_; }
  /// The directory's path as the compiler sees it.
  Path inner_directory() const {
    return workspace_context_.sandbox.inner_directory(directory_.path());
  }
  bool is_confined() const { return workspace_context_.sandbox.is_confined(); }
  /// Lets the compiler read the directory `path`, as the subdirectory `name` of the workspace.
  void show(std::string_view name, const Path& path) { view_.inputs[std::string(name)] = path; }
  /// The variables that the compiler will have, for a toolchain to change.
  Environment& variables() { return view_.variables; }
  /// Makes a root directory that has the toolchain and nothing else, to which files may be added.
  /// The compiler then runs in it, starting in `start`, and so it must outlive the run.
  /// `Unsupported` if there is no sandbox.
  Result<TemporaryDirectory> make_own_root(const Path& start);

  /// Returns a command that runs `arguments` here, confined and limited, for a caller that starts
  /// the process itself. That caller must also enforce the limit on elapsed time.
  Result<Command> prepare(const std::vector<std::string>& arguments,
                          const BuildLimits& limits) const;
  /// Runs `arguments` here to their end, and returns what `interpret_run` makes of it.
  Result<std::string> run(const std::vector<std::string>& arguments, const BuildLimits& limits,
                          const std::stop_token& stop) const;

  /// Reads a file that the compiler wrote. `Unsupported` if there is no regular file of that name.
  Result<std::string> read(const Path& name) const;
  /// Reads the file "output". `Unsupported` if the compiler left any other whose name does not
  /// start with "stoker.", since a flag may have asked for it, and a hit would not bring it.
  Result<std::string> read_only_output() const;

 private:
  Workspace(const WorkspaceContext& workspace_context, SandboxView view,
            TemporaryDirectory directory)
      : workspace_context_(workspace_context),
        view_(std::move(view)),
        directory_(std::move(directory)) {}

  const WorkspaceContext& workspace_context_;
  SandboxView view_;
  TemporaryDirectory directory_;
};

}  // namespace stoker::compile
