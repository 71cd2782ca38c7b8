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

/// A program to start, and the state that it starts in.
struct Command {
  /// The program and its arguments, which no shell interprets. The program is looked up on this
  /// process's PATH unless its name has a slash.
  std::vector<std::string> arguments{};
  /// If this is absent, the child inherits this process's environment.
  std::optional<Environment> environment{};
  /// The child's working directory. If this is empty, it inherits this process's.
  Path directory{};
  /// Maps each of the child's descriptor numbers to the descriptor of this process that it gets,
  /// which the caller still owns. 0, 1 and 2 are /dev/null unless given, and the child has no
  /// others.
  std::map<int, int> descriptors{};
  /// Maps RLIMIT_* resources to the limits, both soft and hard, that the child gets.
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
  /// Returns the status as a shell reports it in `$?`.
  int shell_code() const { return signal != 0 ? 128 + signal : code; }
  /// Returns a text such as "exit status 1" or "SIGSEGV (Segmentation fault)".
  std::string describe() const;
};

/// A child process, which is killed and reaped on destruction. `signal` is thread-safe; `wait` is
/// for one thread at a time.
class Process {
 public:
  virtual ~Process() = default;
  virtual pid_t pid() const = 0;
  /// Returns a descriptor, still owned by this object, that becomes readable when the process ends.
  virtual int exit_descriptor() const = 0;
  /// Sends a signal. It does nothing once the process has been reaped, so it never hits a reused
  /// pid.
  virtual void signal(int number) = 0;
  /// Waits for the process to end, and reaps it. The error is `Timeout` if it still runs at the
  /// deadline. It may be called again, whatever it returned.
  virtual Result<ExitStatus> wait(Deadline deadline) = 0;
};

/// Starts processes, with default signal handling and no signal blocked. Thread-safe.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual Result<std::unique_ptr<Process>> start(const Command& command) = 0;
};

/// Returns the launcher that starts real processes. It holds no state, and lives until this process
/// ends.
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
/// Returns the variable's value, or nothing if it is unset or empty.
std::optional<std::string> environment_variable(const char* name);
/// Finds a program as a shell would, given the value of PATH.
Result<Path> find_program(const std::string& name, std::string_view search_path);
/// The folder that holds this process's executable.
Path program_directory();

}  // namespace stoker
