#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/clock.h"
#include "common/files/file_system.h"
#include "common/process/subprocess.h"

namespace stoker::cli {

/// What /proc says of a process, or of one of its threads.
struct ProcessInfo {
  pid_t pid = 0;
  pid_t parent = 0;
  pid_t group = 0;
  std::string name;
  /// As in `ps`. 'T' is stopped by a signal, 't' by a debugger, and 'Z' is dead.
  char state = 'R';
  int threads = 1;
  Instant began_at;
  Duration cpu{};
  /// What the children that it has reaped had used.
  Duration cpu_of_children{};
  /// These have bit N - 1 set for signal N. They leave out the real-time signals.
  std::uint64_t caught = 0;
  std::uint64_t ignored = 0;
  /// Of a dead process, in the form that wait(2) gives.
  int wait_status = 0;

  bool is_dead() const { return state == 'Z' && threads <= 1; }
  bool catches(int signal) const { return (caught >> (signal - 1) & 1U) != 0; }
  bool ignores(int signal) const { return (ignored >> (signal - 1) & 1U) != 0; }
};

/// Returns a file of /proc/PID, or nothing if it cannot be read. A thread's id serves as a pid too.
std::string read_proc(pid_t pid, std::string_view file);
/// Returns the number after `label` in a text such as that of /proc/PID/status, or 0.
std::uint64_t number_after(const std::string& text, std::string_view label, int base = 10);
/// Returns the entries of a folder of /proc whose names are numbers.
std::vector<int> numbers_in(const Path& folder);

std::optional<ProcessInfo> read_process(pid_t pid);
std::optional<ProcessInfo> read_thread(pid_t pid, pid_t thread);
std::vector<pid_t> threads_of(pid_t pid);
ExitStatus exit_status_of(int wait_status);

/// Sends a thread a real-time signal, unless its process has no handler and so would die of it.
bool signal_if_caught(pid_t pid, pid_t thread, int signal);

/// Some of the host's live processes at one moment, by pid.
class ProcessTable {
 public:
  static ProcessTable of_host();

  /// Returns the descendants of `root`, but for `excluded`, Stoker's daemons and what those have
  /// started. The daemons serve other jobs too, and must outlive this one.
  ProcessTable below(pid_t root, const std::set<pid_t>& excluded) const;

  /// Returns null if the table has no such process.
  const ProcessInfo* find(pid_t pid) const;
  std::vector<const ProcessInfo*> children_of(pid_t pid) const;
  /// Returns the pids of its parent, of that one's parent and so on, as far as they are here.
  std::vector<pid_t> ancestors_of(pid_t pid) const;

  std::map<pid_t, ProcessInfo> all;
};

}  // namespace stoker::cli
