#pragma once

#include <algorithm>
#include <map>
#include <stop_token>
#include <string>
#include <vector>

#include "compile_worker/sandbox/sandbox.h"
#include "services/contracts/compile/run_compiler.h"

namespace stoker::compile {

/// What one run of a compiler may use.
struct BuildLimits {
  Duration time = 30min;
  Bytes memory;
  Bytes output = gibibytes(1);

  Bytes log() const { return std::min(output, mebibytes(8)); }
  bool operator==(const BuildLimits&) const = default;
};

/// What the pool lends every run.
struct WorkspaceContext {
  Launcher& launcher;
  Sandbox sandbox;
  Path scratch;
};

/// What a compiler that succeeded printed. The errors, by what should happen next:
/// - `CompileError`: the source is wrong, or a limit, which the message names, stopped it;
/// - `Unavailable`: something killed the compiler, so try again;
/// - any other: it might work outside the sandbox, so the client should try.
Result<std::string> interpret_run(Result<CompilerRun> run, const BuildLimits& limits);

/// Whether a verdict is that the source is wrong.
bool rejects_source(const Error& error);

/// A fresh directory for one compiler, removed with this object.
class Workspace {
 public:
  static Result<Workspace> create(const WorkspaceContext& workspace_context,
                                  const Installation& toolchain, const Path& root);

  const TemporaryDirectory& directory() const { return directory_; }
  Path inner_directory() const {
    return workspace_context_.sandbox.inner_directory(directory_.path());
  }
  bool is_confined() const { return workspace_context_.sandbox.is_confined(); }
  /// Lets the compiler read `path` under `name`.
  void show(std::string_view name, const Path& path) { view_.inputs[std::string(name)] = path; }

  /// What would run a compiler here, confined and limited.
  Result<Command> prepare(const std::vector<std::string>& arguments,
                          const BuildLimits& limits) const;
  /// Runs it, and returns the `interpret_run`.
  Result<std::string> run(const std::vector<std::string>& arguments, const BuildLimits& limits,
                          const std::stop_token& stop) const;

  /// A file that the compiler wrote.
  Result<std::string> read(const Path& name) const;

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
