#pragma once

#include <map>
#include <memory>
#include <string>

#include "common/clock.h"
#include "device_agent/memory/budget.h"

namespace stoker::agent {

/// The weights of one device's models, by the digest of their bytes. Those that no model uses stay
/// for the next client, until they are stale or their room is needed. Not thread-safe.
class WeightStore {
 public:
  static constexpr Duration kKeptFor = 10min;

  /// Null if there are none of that name.
  std::shared_ptr<const Memory> find(std::string_view name) const {
    const auto found = entries_.find(name);
    return found != entries_.end() ? found->second.memory : nullptr;
  }

  /// Of two clients that bring the same weights, the first wins.
  void add(std::string name, std::shared_ptr<const Memory> memory) {
    entries_.try_emplace(std::move(name), Entry{std::move(memory)});
  }

  /// Call it once a `period`.
  void age(Duration period) {
    for (auto& [name, entry] : entries_) {
      entry.idle = entry.unused() ? entry.idle + period : 0s;
    }
    std::erase_if(entries_, [](const auto& entry) { return entry.second.idle > kKeptFor; });
  }

  void drop_unused() {
    std::erase_if(entries_, [](const auto& entry) { return entry.second.unused(); });
  }

 private:
  struct Entry {
    std::shared_ptr<const Memory> memory;
    Duration idle{};

    bool unused() const { return memory.use_count() == 1; }
  };

  std::map<std::string, Entry, std::less<>> entries_;
};

}  // namespace stoker::agent
