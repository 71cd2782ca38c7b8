#include "cache_service/requests/miss_log.h"

#include <unordered_set>

namespace stoker::cache {
namespace {

constexpr Bytes kMostFields = mebibytes(16);
constexpr std::size_t kMostRemovals = 32768;

}  // namespace

void MissLog::note_miss(const KeyView& key, WallTime at) {
  Miss miss{address_of(key), std::string(key.fields), at, {}};
  const std::size_t hash = std::hash<std::string_view>{}(miss.address);
  const std::scoped_lock lock(mutex_);
  for (const auto* removals : {&older_removals_, &newer_removals_}) {
    if (const auto removal = removals->find(hash); removal != removals->end()) {
      miss.removal = removal->second;
    }
  }
  fields_size_ += Bytes{miss.fields.size()};
  misses_.push_front(std::move(miss));
  while (misses_.size() > kMostMisses || fields_size_ > kMostFields) {
    fields_size_ -= Bytes{misses_.back().fields.size()};
    misses_.pop_back();
  }
}

void MissLog::note_removal(std::string_view address, Removal why) {
  const std::scoped_lock lock(mutex_);
  if (newer_removals_.size() == kMostRemovals) {
    older_removals_ = std::exchange(newer_removals_, {});
  }
  newer_removals_[std::hash<std::string_view>{}(address)] = why;
}

std::vector<Miss> MissLog::recent(const Selection& selection, std::size_t limit) const {
  const std::scoped_lock lock(mutex_);
  std::vector<Miss> chosen;
  std::unordered_set<std::string_view> seen;
  for (const Miss& miss : misses_) {
    if (chosen.size() < limit && selection.matches(key_at(miss.address)) &&
        seen.insert(miss.address).second) {
      chosen.push_back(miss);
    }
  }
  return chosen;
}

}  // namespace stoker::cache
