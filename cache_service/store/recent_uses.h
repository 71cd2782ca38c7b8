#pragma once

#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "cache_service/store/records.h"
#include "common/clock.h"

namespace stoker::cache {

/// Issues stamps, and holds the uses of entries until they are written, so that a read never waits
/// for a write. Thread-safe. A use that is lost, to a crash or a flood, only makes an entry seem
/// older than it is.
class RecentUses {
 public:
  static constexpr std::size_t kCapacity = 16384;

  RecentUses(const Clock& clock, Stamp last) : clock_(clock), last_(last) {}

  Stamp stamp();
  void note(std::string_view address);
  std::vector<std::pair<std::string, Stamp>> take(std::size_t most);

 private:
  Stamp next();

  const Clock& clock_;
  std::mutex mutex_;
  Stamp last_;
  std::unordered_map<std::string, Stamp> uses_;
};

}  // namespace stoker::cache
