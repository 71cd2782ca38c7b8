#include "common/resources.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <sstream>
#include <vector>

namespace stoker {
namespace {

/// A process's cgroups and their ancestors, any of which may set a limit: those of cgroup v2,
/// and those of the v1 hierarchy that holds `controller`.
std::vector<Path> cgroups(const Path& root, const std::string& controller,
                          const std::string& process = "self") {
  std::vector<Path> folders;
  std::ifstream membership(root / "proc" / process / "cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(membership, id, ':') && std::getline(membership, controllers, ':') &&
         std::getline(membership, group)) {
    if (controllers.empty() ||
        fmt::format(",{},", controllers).find("," + controller + ",") != std::string::npos) {
      folders.push_back(root / "sys/fs/cgroup" / controllers);
      for (const Path& name : Path(group).relative_path()) {
        folders.push_back(folders.back() / name);
      }
    }
  }
  return folders;
}

/// Reads a file of lines like "MemAvailable: 1024 kB", and maps each first word to the second.
std::map<std::string, std::string> read_fields(const Path& path) {
  std::map<std::string, std::string> fields;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string name;
    words >> name;
    words >> fields[name];
  }
  return fields;
}

std::uint64_t number_in(const std::string& word, int base = 10) {
  return std::strtoull(word.c_str(), nullptr, base);
}

}  // namespace

std::size_t usable_cpus(const Path& root) {
  cpu_set_t allowed;
  std::int64_t cpus = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0
                          ? CPU_COUNT(&allowed)
                          : ::sysconf(_SC_NPROCESSORS_ONLN);
  for (const Path& folder : cgroups(root, "cpu")) {
    std::int64_t quota = 0;
    std::int64_t period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) {
      cpus = std::min(cpus, (quota + period - 1) / period);
    }
  }
  return static_cast<std::size_t>(cpus);
}

Bytes usable_memory(const Path& root) {
  Bytes memory{static_cast<std::uint64_t>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE))};
  for (const Path& folder : cgroups(root, "memory")) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      if (Bytes limit; std::ifstream(folder / name) >> limit.count) {
        memory = std::min(memory, limit);
      }
    }
  }
  return memory;
}

Bytes free_memory(const Path& root) {
  auto host = read_fields(root / "proc/meminfo");
  Bytes free = host.contains("MemAvailable:") ? kibibytes(number_in(host["MemAvailable:"]))
                                              : usable_memory(root);
  for (const Path& folder : cgroups(root, "memory")) {
    for (const auto& [limit_name, usage_name, prefix] :
         {std::tuple("memory.max", "memory.current", ""),
          {"memory.high", "memory.current", ""},
          {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}}) {
      Bytes limit;
      Bytes used;
      if (std::ifstream(folder / limit_name) >> limit.count &&
          std::ifstream(folder / usage_name) >> used.count && limit < free + used) {
        auto stat = read_fields(folder / "memory.stat");
        const Bytes cached{number_in(stat[fmt::format("{}active_file", prefix)]) +
                           number_in(stat[fmt::format("{}inactive_file", prefix)])};
        free = std::min(free, limit + cached - std::min(used, limit + cached));
      }
    }
  }
  return free;
}

std::vector<Path> memory_cgroups(pid_t pid) { return cgroups("/", "memory", std::to_string(pid)); }

ProcessUsage process_usage() {
  auto status = read_fields("/proc/self/status");
  ProcessUsage usage;
  if (status.contains("Umask:")) {
    usage.umask = static_cast<mode_t>(number_in(status["Umask:"], 8));
  }
  const std::uint64_t peak = number_in(status["VmHWM:"]);
  usage.below_peak = kibibytes(peak - std::min(peak, number_in(status["VmRSS:"])));
  return usage;
}

}  // namespace stoker
