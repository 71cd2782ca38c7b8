#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/clock.h"
#include "common/files/file_system.h"
#include "common/result.h"

namespace stoker {

using Environment = std::map<std::string, std::string>;

struct Command {
  /// No shell reads these. The first is looked up on this process's PATH unless it has a slash.
  std::vector<std::string> arguments{};
  /// This process's, if absent.
  std::optional<Environment> environment{};
  /// This process's, if empty.
  Path directory{};
  /// The child's descriptor numbers, and the ones here to put there. 0, 1 and 2 are /dev/null
  /// unless given, and the child has no others.
  std::map<int, int> descriptors{};
  /// RLIMIT_* resources and their limits.
  std::map<int, std::uint64_t> limits{};
  /// Gives the child a session of its own. Signals then go to its whole process group.
  bool own_session = false;
  /// Has the kernel kill the child when the *thread* that started it ends.
  bool die_with_parent = false;
  /// Leaves ignored the signals that this process ignores.
  bool keep_ignored_signals = false;
};

struct ExitStatus {
  int code = 0;
  /// The signal that ended the process, or 0.
  int signal = 0;

  bool success() const { return code == 0 && signal == 0; }
  /// As a shell reports it.
  int shell_code() const { return signal != 0 ? 128 + signal : code; }
  /// "exit status 1", "SIGSEGV (Segmentation fault)".
  std::string describe() const;
};

/// A child process, which is killed and reaped on destruction. `signal` is thread-safe; `wait` is
/// for one thread at a time.
class Process {
 public:
  virtual ~Process() = default;
  virtual pid_t pid() const = 0;
  /// Becomes readable when the process ends.
  virtual int exit_descriptor() const = 0;
  /// Does nothing once the process has been reaped.
  virtual void signal(int number) = 0;
  /// `Timeout` if it still runs at the deadline. May be called again.
  virtual Result<ExitStatus> wait(Deadline deadline) = 0;
};

/// Starts processes, with default signal handling and no signal blocked. Thread-safe.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual Result<std::unique_ptr<Process>> start(const Command& command) = 0;
};

/// The real one. It holds no state.
Launcher& local_launcher();

struct Output {
  ExitStatus status;
  std::string out;
  std::string err;
};

/// Runs a command to its end and collects what it prints. It is killed at the deadline (`Timeout`)
/// or when it has printed more than `limit` (`Overloaded`).
Result<Output> capture(Launcher& launcher, Command command, Deadline deadline,
                       Bytes limit = mebibytes(16));

Environment current_environment();
/// Empty if the variable is unset or empty.
std::optional<std::string> environment_variable(const char* name);
/// Where a shell would find the program, given the value of PATH.
Result<Path> find_program(const std::string& name, std::string_view search_path);
/// The folder that holds this process's executable.
Path program_directory();

}  // namespace stoker
