#include "services/client/model/build.h"

#include <fcntl.h>
#include <unistd.h>

#include "common/fd.h"
#include "common/process/subprocess.h"
#include "common/text.h"
#include "services/rpc/await.h"
#include "services/stack/python_program.h"

namespace stoker::model {
namespace {

constexpr Bytes kLargestBuildLog = mebibytes(16);

/// Returns the Python that the `stoker` command would use, so that both build in the same way.
Result<std::string> find_builder_python(const Stack& stack) {
  const std::string search_path =
      stack.programs.empty()
          ? fmt::format("{}:{}", program_directory(), environment_variable("PATH").value_or(""))
          : stack.programs.native();
  const Result<Path> command = find_program("stoker", search_path);
  if (!command) {
    return fail(Code::kUnsupported,
                "it is an exported program, and the `stoker` command that would build it is not on "
                "PATH; load the package that `stoker model build` makes of it");
  }
  // The command may be a link into a virtual environment, whose Python is the one wanted.
  std::error_code ignored;
  return python_beside(std::filesystem::canonical(*command, ignored).parent_path());
}

}  // namespace

Status build_package(const Stack& stack, const Path& program, const std::string& target,
                     const Path& package) {
  STOKER_ASSIGN(const std::string python, find_builder_python(stack));
  const Path error_file = package.parent_path() / "error";
  const Path log_file = package.parent_path() / "log";
  Environment environment = current_environment();
  // Otherwise a torch.py in the current folder would be imported in PyTorch's place.
  environment["PYTHONSAFEPATH"] = "1";
  if (!stack.home.empty()) {
    environment["STOKER_HOME"] = stack.home;
  }
  const Fd log(::open(log_file.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (!log) {
    return fail_errno("cannot create {}", log_file);
  }
  const auto builder = local_launcher().start(
      {.arguments = {python, "-m", kBuildModule, std::filesystem::absolute(program), target,
                     package, error_file},
       .environment = std::move(environment),
       .descriptors = {{STDERR_FILENO, log.get()}}});
  if (!builder) {
    return fail(Code::kCompileError, "building it needs Python with the stoker package: {}",
                builder.error().message);
  }

  Result<ExitStatus> status = (*builder)->wait(Deadline::after(0s));
  for (; !status; status = (*builder)->wait(Deadline::after(rpc::kInterruptPeriod))) {
    STOKER_TRY(rpc::check_interrupt());
  }
  if (status->success()) {
    return {};
  }
  if (const auto cause = read_file(local_file_system(), error_file, kLargestBuildLog)) {
    return fail(Code::kCompileError, "its build failed: {}", trim(*cause));
  }
  // The builder crashed, or could not import what it needs, so only its output can tell why.
  STOKER_ASSIGN(const std::string printed,
                read_file(local_file_system(), log_file, kLargestBuildLog));
  return fail(Code::kCompileError, "its build ended with {}: {}", status->describe(),
              trim(printed));
}

}  // namespace stoker::model
