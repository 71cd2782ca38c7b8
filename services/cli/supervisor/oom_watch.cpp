#include "services/cli/supervisor/oom_watch.h"

#include <algorithm>
#include <fstream>

#include "common/resources.h"

namespace stoker::cli {
namespace {

/// A large process takes seconds to die.
constexpr Duration kLongestDeath = 10s;

std::optional<std::uint64_t> read_oom_kills(const Path& file) {
  std::ifstream lines(file);
  std::string name;
  for (std::uint64_t count = 0; lines >> name >> count;) {
    if (name == "oom_kill") {
      return count;
    }
  }
  return std::nullopt;
}

}  // namespace

void OomWatch::include(pid_t pid) {
  const std::vector<Path> folders = memory_cgroups(pid);
  if (folders.empty()) {
    return;  // The process has gone.
  }
  // The innermost cgroup that keeps the count is used. A root cgroup has none, but the host has.
  std::vector<Path> files{"/proc/vmstat"};
  for (const Path& folder : folders) {
    files.insert(files.begin(), {folder / "memory.events", folder / "memory.oom_control"});
  }
  for (const Path& file : files) {
    if (const auto count = read_oom_kills(file)) {
      counts_.emplace(file, *count);
      return;
    }
  }
}

void OomWatch::look() {
  std::uint64_t fresh = 0;
  for (auto& [file, count] : counts_) {
    const std::uint64_t before = std::exchange(count, read_oom_kills(file).value_or(count));
    fresh = std::max(fresh, count - std::min(before, count));
  }
  const Instant now = std::chrono::steady_clock::now();
  std::erase_if(kills_, [&](Instant kill) { return kill < now - 10min; });
  kills_.insert(kills_.end(), std::min<std::uint64_t>(fresh, 100), now);
}

void OomWatch::discount_last_kill() {
  if (has_killed_around(std::chrono::steady_clock::now())) {
    kills_.pop_back();
  }
}

bool OomWatch::has_killed_around(Instant death) {
  look();
  return !kills_.empty() && kills_.back() > death - kLongestDeath;
}

}  // namespace stoker::cli
