#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "cache_service/store/selection.h"

namespace stoker::cache {

/// A lookup that found no entry.
struct Miss {
  std::string address;
  /// The key's fields, as `encode_fields` gives them.
  std::string fields;
  WallTime at;
  /// Why the entry was removed, if it existed recently.
  std::optional<Removal> removal;
};

/// Remembers the latest misses for `stoker cache explain`, and the latest removals, which may be
/// their cause. It is in memory only, and forgets the oldest of each when it is full. Thread-safe.
class MissLog {
 public:
  static constexpr std::size_t kMostMisses = 1000;

  void note_miss(const KeyView& key, WallTime at);
  void note_removal(std::string_view address, Removal why);
  /// Returns up to `limit` of the selected misses, newest first, and only the newest for each key.
  std::vector<Miss> recent(const Selection& selection, std::size_t limit) const;

 private:
  mutable std::mutex mutex_;
  std::deque<Miss> misses_;
  Bytes fields_size_;
  /// Removals, by the hash of the address, in two generations. When the newer one is full it
  /// replaces the older one, which bounds their size without tracking the age of each removal.
  std::unordered_map<std::size_t, Removal> newer_removals_;
  std::unordered_map<std::size_t, Removal> older_removals_;
};

}  // namespace stoker::cache
