#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "cache_service/store/selection.h"

namespace stoker::cache {

struct Miss {
  std::string address;
  /// Encoded.
  std::string fields;
  WallTime at;
  /// What had become of the entry, if there once was one.
  std::optional<Removal> removal;
};

/// The latest misses, and the latest removals that may explain them. In memory only, and bounded.
/// Thread-safe.
class MissLog {
 public:
  static constexpr std::size_t kMostMisses = 1000;

  void note_miss(const KeyView& key, WallTime at);
  void note_removal(std::string_view address, Removal why);
  /// Newest first, and each key once.
  std::vector<Miss> recent(const Selection& selection, std::size_t limit) const;

 private:
  mutable std::mutex mutex_;
  std::deque<Miss> misses_;
  Bytes fields_size_;
  /// By the hash of the address. When the newer is full it becomes the older.
  std::unordered_map<std::size_t, Removal> newer_removals_;
  std::unordered_map<std::size_t, Removal> older_removals_;
};

}  // namespace stoker::cache
