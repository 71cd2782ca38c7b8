#pragma once

#include <map>
#include <memory>
#include <string>

#include "common/clock.h"
#include "device_agent/memory/budget.h"

namespace stoker::agent {

/// The weights of one device's models, named by a digest of their bytes so that clients share one
/// copy. Weights that no model uses are kept for the next client, until `kKeptFor` has passed or
/// their memory is needed. Not thread-safe.
class WeightStore {
 public:
  static constexpr Duration kKeptFor = 10min;

  /// Returns null if there are no weights of that name. They count as in use while the result is
  /// held.
  std::shared_ptr<const Memory> find(std::string_view name) const {
    const auto found = entries_.find(name);
    return found != entries_.end() ? found->second.memory : nullptr;
  }

  /// If two clients upload the same weights at once, the first copy is kept.
  void add(std::string name, std::shared_ptr<const Memory> memory) {
    entries_.try_emplace(std::move(name), Entry{std::move(memory)});
  }

  /// Drops the weights that have been unused for `kKeptFor`. Call it once every `period`.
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
