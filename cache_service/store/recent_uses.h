#pragma once

#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "cache_service/store/records.h"
#include "common/clock.h"

namespace stoker::cache {

/// Collects in memory the times at which entries were used, so that a read need not write to the
/// database. The store writes them out in batches. A use that is lost, in a crash or because the
/// buffer is full, only makes its entry seem older than it is. Thread-safe.
class RecentUses {
 public:
  static constexpr std::size_t kCapacity = 16384;

  /// `last` is the newest stamp in the store. All new ones are later, even if the clock is set
  /// back.
  RecentUses(const Clock& clock, Stamp last) : clock_(clock), last_(last) {}

  /// Returns the current time as a stamp that is later than every one before.
  Stamp stamp();
  /// Records that the entry was used now.
  void note(std::string_view address);
  /// Removes and returns up to `most` addresses, each with its latest use, in no particular order.
  std::vector<std::pair<std::string, Stamp>> take(std::size_t most);

 private:
  Stamp next();

  const Clock& clock_;
  std::mutex mutex_;
  Stamp last_;
  std::unordered_map<std::string, Stamp> uses_;
};

}  // namespace stoker::cache
