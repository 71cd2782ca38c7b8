#include "services/cli/supervisor/signal_routes.h"

#include <algorithm>
#include <csignal>

namespace stoker::cli {
namespace {

bool is_shell(const ProcessInfo& process) {
  static const std::set<std::string> shells{"ash", "bash", "busybox", "dash", "ksh", "sh", "zsh"};
  // A script that is run by its own name gives that name to the process, so the program must tell.
  std::error_code gone;
  const Path link = fmt::format("/proc/{}/exe", process.pid);
  return shells.contains(std::filesystem::read_symlink(link, gone).filename());
}

/// A trap on EXIT has bash catch every fatal signal, only to die of it. Its script is the only
/// evidence of whether it also has a trap for a signal that is not meant to stop it.
bool would_die_of_notice(const ProcessInfo& process, int signal) {
  if (is_stop_signal(signal) || !process.catches(SIGVTALRM) || !is_shell(process)) {
    return false;
  }
  std::error_code none;
  const bool has_script =
      std::filesystem::is_regular_file(fmt::format("/proc/{}/fd/255", process.pid), none);
  const std::string script =
      read_proc(process.pid, "cmdline") + (has_script ? read_proc(process.pid, "fd/255") : "");
  return script.find(signal == SIGUSR1 ? "USR1" : "USR2") == std::string::npos;
}

/// The processes that get a signal, out of one process and its descendants.
struct Route {
  std::vector<const ProcessInfo*> targets;
  bool is_handled = false;
};

Route route_from(const ProcessTable& job, const ProcessInfo& process, int signal) {
  const bool handles = process.catches(signal) && !would_die_of_notice(process, signal);
  if (handles && !is_shell(process)) {
    return {{&process}, true};
  }
  std::vector<Route> branches;
  for (const ProcessInfo* child : job.children_of(process.pid)) {
    // A shell has its background commands ignore SIGQUIT. Its trap can run while they do.
    if (!handles || !child->ignores(SIGQUIT)) {
      branches.push_back(route_from(job, *child, signal));
    }
  }
  const bool handled_below = std::ranges::any_of(branches, &Route::is_handled);
  Route route{.is_handled = handles || handled_below};
  // A launcher must not die of a signal that was only meant to tell the trainer something.
  if (handles || is_stop_signal(signal) || !handled_below) {
    route.targets.push_back(&process);
  }
  for (const Route& branch : branches) {
    // A helper such as `tee` stays, because the trainer still writes to it while it shuts down.
    if (branch.is_handled || !handled_below) {
      route.targets.insert(route.targets.end(), branch.targets.begin(), branch.targets.end());
    }
  }
  return route;
}

}  // namespace

bool is_stop_signal(int signal) { return signal != SIGUSR1 && signal != SIGUSR2; }

std::vector<const ProcessInfo*> signal_targets(const ProcessTable& job, pid_t root, int signal) {
  std::vector<const ProcessInfo*> targets;
  for (const ProcessInfo* top : job.children_of(root)) {
    const Route route = route_from(job, *top, signal);
    targets.insert(targets.end(), route.targets.begin(), route.targets.end());
  }
  return targets;
}

}  // namespace stoker::cli
