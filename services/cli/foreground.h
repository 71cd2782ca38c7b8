#pragma once

#include <map>
#include <vector>

#include "common/fd.h"
#include "common/process/subprocess.h"

namespace stoker::cli {

/// Runs commands in the foreground, passing on the signals that this process gets. Make it before
/// the process has other threads.
class Foreground {
 public:
  Foreground();

  Result<ExitStatus> run(const Command& command);
  /// Returns a descriptor that becomes readable when a signal arrives, for a caller that does not
  /// use `run`.
  const Fd& signals() const { return signals_; }
  struct Signal {
    int number = 0;
    bool is_from_keys = false;  ///< The terminal sent it, to the whole process group.
  };
  /// Returns the signals that have arrived, without waiting.
  std::vector<Signal> take_signals();

  /// If Ctrl-C killed the command, this dies of SIGINT too. A shell leaves a loop at Ctrl-C only if
  /// its own child died of that signal.
  void die_if_interrupted(const ExitStatus& status) const;

 private:
  Fd signals_;
  /// Whether Ctrl-C has been pressed.
  bool interrupted_ = false;
};

/// Prints to standard error and ignores any failure, since a full disk or a closed pipe must not
/// change the command's exit status.
void say(const std::string& text);

/// Returns the descriptors that this process inherited, for `Command::descriptors`. Launchers such
/// as MPI's, and the shell's `<(…)`, hand a command more than the usual three.
Result<std::map<int, int>> inherited_descriptors();

}  // namespace stoker::cli
