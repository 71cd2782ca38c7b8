#include "services/cli/supervisor/process_table.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <sstream>

#include "common/text.h"
#include "services/stack/home.h"

namespace stoker::cli {
namespace {

/// Reads the line that proc_pid_stat(5) describes.
std::optional<ProcessInfo> parse_stat(pid_t pid, const std::string& line) {
  // The name is in parentheses, and may hold any character.
  const std::size_t open = line.find('(');
  const std::size_t close = line.rfind(") ");
  if (close == std::string::npos) {
    return std::nullopt;
  }
  const auto fields = split(std::string_view(line).substr(close + 2), ' ');
  const auto field = [&](std::size_t number) {
    const std::string text(number - 3 < fields.size() ? fields[number - 3] : "0");
    return std::strtoll(text.c_str(), nullptr, 10);
  };
  static const Duration tick = Duration(1s) / ::sysconf(_SC_CLK_TCK);
  timespec uptime{};
  ::clock_gettime(CLOCK_BOOTTIME, &uptime);
  const Instant booted_at =
      std::chrono::steady_clock::now() - uptime.tv_sec * 1s - uptime.tv_nsec * 1ns;
  return ProcessInfo{.pid = pid,
                     .parent = static_cast<pid_t>(field(4)),
                     .group = static_cast<pid_t>(field(5)),
                     .name = line.substr(open + 1, close - open - 1),
                     .state = line[close + 2],
                     .threads = static_cast<int>(field(20)),
                     .began_at = booted_at + field(22) * tick,
                     .cpu = (field(14) + field(15)) * tick,
                     .cpu_of_children = (field(16) + field(17)) * tick,
                     .caught = static_cast<std::uint64_t>(field(34)),
                     .ignored = static_cast<std::uint64_t>(field(33)),
                     .wait_status = static_cast<int>(field(52))};
}

bool outlives_jobs(const ProcessInfo& process) {
  // PyTorch's manager of shared memory ends by itself, once it has removed what a dead job left.
  return process.name.starts_with("torch_shm_man") ||
         std::ranges::any_of(kDaemons, [&](Daemon daemon) {
           return process.name == fmt::format("stoker-{}", name_of(daemon));
         });
}

}  // namespace

std::string read_proc(pid_t pid, std::string_view file) {
  std::ostringstream text;
  text << std::ifstream(fmt::format("/proc/{}/{}", pid, file)).rdbuf();
  return text.str();
}

std::uint64_t number_after(const std::string& text, std::string_view label, int base) {
  const std::size_t at = text.find(label);
  return at == std::string::npos ? 0 : std::strtoull(&text[at + label.size()], nullptr, base);
}

std::vector<int> numbers_in(const Path& folder) {
  std::vector<int> numbers;
  if (const auto names = local_file_system().list(folder)) {
    for (const std::string& name : *names) {
      if (std::isdigit(static_cast<unsigned char>(name[0])) != 0) {
        numbers.push_back(std::stoi(name));
      }
    }
  }
  return numbers;
}

std::optional<ProcessInfo> read_process(pid_t pid) {
  return parse_stat(pid, read_proc(pid, "stat"));
}

std::optional<ProcessInfo> read_thread(pid_t pid, pid_t thread) {
  return parse_stat(thread, read_proc(pid, fmt::format("task/{}/stat", thread)));
}

std::vector<pid_t> threads_of(pid_t pid) { return numbers_in(fmt::format("/proc/{}/task", pid)); }

ExitStatus exit_status_of(int wait_status) {
  return WIFSIGNALED(wait_status) ? ExitStatus{.signal = WTERMSIG(wait_status)}
                                  : ExitStatus{.code = WEXITSTATUS(wait_status)};
}

bool signal_if_caught(pid_t pid, pid_t thread, int signal) {
  const std::uint64_t caught = number_after(read_proc(pid, "status"), "\nSigCgt:", 16);
  return (caught >> (signal - 1) & 1U) != 0 && ::tgkill(pid, thread, signal) == 0;
}

ProcessTable ProcessTable::of_host() {
  ProcessTable table;
  for (const pid_t pid : numbers_in("/proc")) {
    if (auto process = read_process(pid); process && !process->is_dead()) {
      table.all[pid] = *std::move(process);
    }
  }
  return table;
}

ProcessTable ProcessTable::below(pid_t root, const std::set<pid_t>& excluded) const {
  ProcessTable table;
  for (std::vector<pid_t> pending{root}; !pending.empty();) {
    const pid_t parent = pending.back();
    pending.pop_back();
    for (const ProcessInfo* child : children_of(parent)) {
      if (!excluded.contains(child->pid) && !outlives_jobs(*child) &&
          table.all.emplace(child->pid, *child).second) {
        pending.push_back(child->pid);
      }
    }
  }
  return table;
}

const ProcessInfo* ProcessTable::find(pid_t pid) const {
  const auto found = all.find(pid);
  return found == all.end() ? nullptr : &found->second;
}

std::vector<const ProcessInfo*> ProcessTable::children_of(pid_t pid) const {
  std::vector<const ProcessInfo*> children;
  for (const auto& [_, process] : all) {
    if (process.parent == pid) {
      children.push_back(&process);
    }
  }
  return children;
}

std::vector<pid_t> ProcessTable::ancestors_of(pid_t pid) const {
  std::vector<pid_t> ancestors;
  const ProcessInfo* process = find(pid);
  // The table is not read in one instant, so a reused pid could make a cycle.
  while (process != nullptr && ancestors.size() < all.size()) {
    process = find(process->parent);
    if (process != nullptr) {
      ancestors.push_back(process->pid);
    }
  }
  return ancestors;
}

}  // namespace stoker::cli
