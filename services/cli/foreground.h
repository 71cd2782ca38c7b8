#pragma once

#include <map>

#include "common/fd.h"
#include "common/process/subprocess.h"

namespace stoker::cli {

/// Runs commands in the foreground, passing on the signals that this process gets. Make it before
/// the process has other threads.
class Foreground {
 public:
  Foreground();

  Result<ExitStatus> run(const Command& command);
  /// Returns a descriptor that becomes readable when a signal arrives. Watch it only while no
  /// command runs.
  int signals() const { return signals_.get(); }

  /// Whether a signal has asked this process to stop, in which case the command should not be
  /// restarted.
  bool told_to_stop() const { return told_to_stop_; }
  /// If Ctrl-C killed the command, this dies of SIGINT too. A shell leaves a loop at Ctrl-C only if
  /// its own child died of that signal.
  void die_if_interrupted(const ExitStatus& status) const;

 private:
  Fd signals_;
  bool told_to_stop_ = false;
  bool interrupted_ = false;
};

/// Prints to standard error and ignores any failure, since a full disk or a closed pipe must not
/// change the command's exit status.
void say(const std::string& text);

/// Returns the descriptors that this process inherited, for `Command::descriptors`. Launchers such
/// as MPI's, and the shell's `<(…)`, hand a command more than the usual three.
Result<std::map<int, int>> inherited_descriptors();

}  // namespace stoker::cli
