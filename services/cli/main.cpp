#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <new>

#include "common/process/subprocess.h"
#include "common/version.h"
#include "services/cli/commands/commands.h"
#include "services/cli/supervisor/witness.h"
#include "services/cli/usage.h"
#include "services/stack/python_program.h"

namespace stoker::cli {

CLI::App& Commands::add(const std::string& name, const std::string& purpose,
                        const std::string& example, Action action, CLI::App* parent) {
  CLI::App& command = *(parent != nullptr ? *parent : root_).add_subcommand(name, purpose);
  command.footer("Example: " + example);
  command.callback([this, action = std::move(action)] { chosen_ = action; });
  return command;
}

std::string python_program() { return python_beside(program_directory()); }

Error become_python(std::string_view command, const std::string& module,
                    std::vector<std::string> arguments) {
  const std::string python = python_program();
  arguments.insert(arguments.begin(), {python, "-m", module});
  std::vector<char*> words(arguments.size() + 1);
  std::ranges::transform(arguments, words.begin(), [](std::string& word) { return word.data(); });
  // Without this, a torch.py in the current folder would be imported in PyTorch's place.
  ::setenv("PYTHONSAFEPATH", "1", 1);
  ::execvp(words[0], words.data());
  return fail_errno("`stoker {}` needs Python with the stoker package, and cannot run {}", command,
                    python);
}

CLI::App& Commands::group(const std::string& name, const std::string& purpose,
                          const std::string& example) {
  return *root_.add_subcommand(name, purpose)->footer("Example: " + example)->require_subcommand(1);
}

}  // namespace stoker::cli

int main(int argc, char** argv) {
  using namespace stoker;
  if (argc == 3 && argv[1] == cli::kWitnessArgument) {
    return cli::run_witness(argv[2]);
  }
  CLI::App app("Gives a training job back the time it loses to compiling, saving and crashes.",
               "stoker");
  app.set_version_flag("--version", fmt::format("stoker {}", kVersion));
  app.footer("Example: stoker run --restarts 3 -- python train.py");
  app.require_subcommand(1);

  const std::string_view first = argc > 1 ? argv[1] : "";
  char** const end = argv + argc;
  char** const dashes =
      first == "run" || first == "trace" ? std::find(argv, end, std::string_view("--")) : end;
  cli::Commands commands(app, {dashes == end ? end : dashes + 1, end});
  cli::add_stack_commands(commands);
  cli::add_key_commands(commands);
  cli::add_run_command(commands);
  cli::add_build_command(commands);
  cli::add_cache_commands(commands);
  cli::add_checkpoint_commands(commands);
  cli::add_device_commands(commands);
  cli::add_model_commands(commands);
  cli::add_watch_commands(commands);

  if (const auto status = cli::parse_or_explain(app, static_cast<int>(dashes - argv), argv)) {
    return *status;
  }
  const Result<int> status = [&]() -> Result<int> {
    try {
      const Result<int> outcome = commands.chosen()();
      return std::fflush(stdout) == 0 ? outcome : fail_errno("cannot write to standard output");
    } catch (const std::system_error& problem) {
      return Error{Code::kStorageError, problem.what()};
    } catch (const std::bad_alloc&) {
      return Error{Code::kOutOfMemory, "out of memory; see `ulimit -v` and `ulimit -d`"};
    }
  }();
  if (!status) {
    (void)std::fputs(fmt::format("stoker: {}\n", status.error().message).c_str(), stderr);
    return 1;
  }
  return *status;
}
