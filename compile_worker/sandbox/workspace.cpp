#include "compile_worker/sandbox/workspace.h"

#include <sys/resource.h>

#include <algorithm>
#include <csignal>

#include "services/contracts/compile/string_list.h"
#include "stoker/compiler.h"

namespace stoker::compile {
namespace {

constexpr std::string_view kOverLimit = "stoker-compile: error: the compiler was stopped at the";

Error over_limit(std::string_view what, const std::string& limit) {
  return fail(Code::kCompileError, "{0} {1} limit of {2}; raise compile.job_{1}_limit\n",
              kOverLimit, what, limit);
}

/// Whether one of the compiler's programs printed any of these phrases. Lines that quote the source
/// or give a place in it are skipped, since the source could contain any phrase.
bool tool_says(std::string_view log, std::initializer_list<std::string_view> phrases) {
  return std::ranges::any_of(split(log, '\n'), [&](std::string_view line) {
    return !line.starts_with(' ') && !line.starts_with("stoker.") &&
           std::ranges::any_of(phrases, [&](std::string_view phrase) {
             return line.find(phrase) != std::string_view::npos;
           });
  });
}

/// Whether the log has an error at a line of the source, and nothing that the pool could have
/// caused. A missing file or a full disk may be the pool's fault, and the pool breaks the time
/// macros on purpose.
bool blames_source(const std::string& log) {
  for (const std::string_view doubtful :
       {"fatal error", "catastrophic error", "internal compiler", "Assembler messages",
        "SOURCE_DATE_EPOCH", "__TIMESTAMP__"}) {
    if (log.find(doubtful) != std::string::npos) {
      return false;
    }
  }
  return std::ranges::any_of(parse_diagnostics(log), [](const Diagnostic& diagnostic) {
    return diagnostic.severity == Diagnostic::Severity::kError && diagnostic.line != 0;
  });
}

Error explain_failure(CompilerRun run, const BuildLimits& limits) {
  // Bubblewrap reports a signal as a shell does, by exiting with 128 plus its number.
  const int code = run.status.shell_code();
  if (tool_says(run.log, {"out of memory", "memory exhausted", "bad_alloc", "OUT_OF_MEMORY",
                          "MemoryError", "Memory allocation failure"})) {
    return over_limit("memory", to_string(limits.memory));
  }
  if (code == 128 + SIGXFSZ || tool_says(run.log, {"File size limit exceeded", "File too large"})) {
    return over_limit("output", to_string(limits.output));
  }
  if (code > 128 || tool_says(run.log, {"signal terminated program", "terminated with signal"})) {
    return fail(Code::kUnavailable, "the compiler was killed");
  }
  if (blames_source(run.log)) {
    return {Code::kCompileError, std::move(run.log)};
  }
  return fail(Code::kUnsupported, "in the pool's sandbox: {}", run.log.substr(0, 1000));
}

}  // namespace

Result<Workspace> Workspace::create(const WorkspaceContext& workspace_context,
                                    const Installation& toolchain, const Path& root) {
  STOKER_ASSIGN(auto directory, TemporaryDirectory::create(workspace_context.scratch));
  SandboxView view{toolchain, root, directory.path(), {}};
  return Workspace(workspace_context, std::move(view), std::move(directory));
}

Result<std::string> Workspace::read(const Path& name) const {
  const Path path = directory_.path() / name;
  std::error_code ignored;
  // Refuse a symbolic link. It would be followed here, outside the sandbox, and could lead to any
  // file.
  if (!is_regular_file(symlink_status(path, ignored))) {
    return fail(Code::kUnsupported, "the compiler wrote no output");
  }
  return read_file(local_file_system(), path, kMaxFileSize);
}

Result<std::string> Workspace::read_only_output() const {
  STOKER_ASSIGN(const auto names, local_file_system().list(directory_.path()));
  for (const std::string& name : names) {
    if (name != "output" && !name.starts_with("stoker.")) {
      return fail(Code::kUnsupported, "the compiler also writes {}", name);
    }
  }
  return read("output");
}

Result<TemporaryDirectory> Workspace::make_own_root(const Path& start) {
  if (!is_confined()) {
    return fail(Code::kUnsupported, "only a sandbox can show a compiler the requester's paths");
  }
  STOKER_ASSIGN(auto root, TemporaryDirectory::create(workspace_context_.scratch));
  using Copy = std::filesystem::copy_options;
  std::error_code error;
  std::filesystem::copy(view_.root, root.path(), Copy::recursive | Copy::create_hard_links, error);
  if (error) {
    return system_error(error.value(), "cannot copy the toolchain");
  }
  STOKER_TRY(local_file_system().make_directories(root.path() / start.relative_path()));
  view_.root = root.path();
  view_.start = start;
  view_.variables["TMPDIR"] = inner_directory();
  return root;
}

Result<Command> Workspace::prepare(const std::vector<std::string>& arguments,
                                   const BuildLimits& limits) const {
  STOKER_ASSIGN(Command command, workspace_context_.sandbox.wrap(view_, arguments));
  // The pool enforces the time limit itself. The limit on CPU time is for an unconfined compiler
  // that keeps running after the pool has died.
  command.limits = {{RLIMIT_AS, limits.memory.count},
                    {RLIMIT_FSIZE, limits.output.count},
                    {RLIMIT_CPU, static_cast<std::uint64_t>(to_seconds(limits.time)) + 2},
                    {RLIMIT_CORE, 0}};
  return command;
}

Result<std::string> Workspace::run(const std::vector<std::string>& arguments,
                                   const BuildLimits& limits, const std::stop_token& stop) const {
  STOKER_ASSIGN(Command command, prepare(arguments, limits));
  return interpret_run(run_compiler(workspace_context_.launcher, std::move(command),
                                    {Deadline::after(limits.time), stop}, limits.log()),
                       limits);
}

Result<std::string> interpret_run(Result<CompilerRun> run, const BuildLimits& limits) {
  if (run) {
    if (run->status.success()) {
      return std::move(run->log);
    }
    return explain_failure(*std::move(run), limits);
  }
  if (run.error().code == Code::kTimeout) {
    return over_limit("time", to_string(limits.time));
  }
  if (run.error().code == Code::kOverloaded && limits.log() == limits.output) {
    return over_limit("output", to_string(limits.output));
  }
  return run.error();
}

bool rejects_source(const Error& error) {
  return error.code == Code::kCompileError && !error.message.starts_with(kOverLimit);
}

}  // namespace stoker::compile
