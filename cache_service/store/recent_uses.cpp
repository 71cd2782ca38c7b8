#include "cache_service/store/recent_uses.h"

#include <algorithm>

namespace stoker::cache {

Stamp RecentUses::stamp() {
  const std::scoped_lock lock(mutex_);
  return next();
}

void RecentUses::note(std::string_view address) {
  const std::scoped_lock lock(mutex_);
  if (uses_.size() < kCapacity) {
    uses_[std::string(address)] = next();
  }
}

std::vector<std::pair<std::string, Stamp>> RecentUses::take(std::size_t most) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::pair<std::string, Stamp>> taken;
  while (taken.size() < most && !uses_.empty()) {
    auto use = uses_.extract(uses_.begin());
    taken.emplace_back(std::move(use.key()), use.mapped());
  }
  return taken;
}

Stamp RecentUses::next() {
  const Duration now = clock_.wall().time_since_epoch();
  last_ = std::max(last_ + 1, static_cast<Stamp>(now.count()));
  return last_;
}

}  // namespace stoker::cache
