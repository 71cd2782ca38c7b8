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
  /// With no command running, it becomes readable at the first signal.
  int signals() const { return signals_.get(); }

  bool told_to_stop() const { return told_to_stop_; }
  /// A shell leaves a loop at Ctrl-C only if its command died of it.
  void die_if_interrupted(const ExitStatus& status) const;

 private:
  Fd signals_;
  bool told_to_stop_ = false;
  bool interrupted_ = false;
};

/// To standard error, where a full disk or a closed pipe must not cost the command's exit status.
void say(const std::string& text);

/// Launchers such as MPI's, and the shell's `<(…)`, hand a command more than three descriptors.
Result<std::map<int, int>> inherited_descriptors();

}  // namespace stoker::cli
