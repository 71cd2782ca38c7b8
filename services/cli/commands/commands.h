#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/result.h"

namespace CLI {
class App;
}

namespace stoker::cli {

/// Runs the chosen command and gives the exit status. An error is printed, and exits with 1.
using Action = std::function<Result<int>()>;

/// The `stoker` command, as each group of subcommands sees it.
class Commands {
 public:
  Commands(CLI::App& root, std::vector<std::string> trailing)
      : root_(root), trailing_(std::move(trailing)) {}

  /// Adds a subcommand, under `parent` if given, and returns it for its options to be added.
  /// `example` is a whole command line, which ends its help and follows each mistake in its use.
  CLI::App& add(const std::string& name, const std::string& purpose, const std::string& example,
                Action action, CLI::App* parent = nullptr);
  /// Adds a subcommand that only holds others.
  CLI::App& group(const std::string& name, const std::string& purpose, const std::string& example);

  /// What follows `stoker run … --` or `stoker trace … --`. CLI11 never sees it, since it would
  /// split "[a,b]" in two.
  const std::vector<std::string>& trailing() const { return trailing_; }
  /// Returns the action of the subcommand that was named. Call it after parsing.
  const Action& chosen() const { return chosen_; }

 private:
  CLI::App& root_;
  std::vector<std::string> trailing_;
  Action chosen_;
};

void add_stack_commands(Commands& commands);
void add_key_commands(Commands& commands);
void add_run_command(Commands& commands);
void add_build_command(Commands& commands);
void add_cache_commands(Commands& commands);
void add_checkpoint_commands(Commands& commands);
void add_device_commands(Commands& commands);
void add_model_commands(Commands& commands);
void add_watch_commands(Commands& commands);

/// Returns the Python that most likely has the stoker package: the one beside this program, or else
/// python3.
std::string python_program();
/// Replaces this process with that Python running `module`, to carry out `stoker COMMAND`. It
/// returns only if Python cannot be started.
Error become_python(std::string_view command, const std::string& module,
                    std::vector<std::string> arguments);

}  // namespace stoker::cli
