#include "checkpoint_stager/session/nan_warnings.h"

#include "services/client/checkpoint/nans.h"

namespace stoker::checkpoint {

void NanWarnings::start_from(std::span<const uint32_t> keys) {
  if (!keys_) {
    keys_.emplace(keys.begin(), keys.end());
  }
}

std::optional<std::string> NanWarnings::compare(const SaveInfo& save, const Image& image) {
  // Saves are examined on several threads, so an older one may finish last.
  if (save.sequence < sequence_) {
    return std::nullopt;
  }
  sequence_ = save.sequence;
  std::set<uint32_t> keys;
  std::vector<std::string_view> newly;
  for (const size_t position : image.items_with_nans()) {
    const std::string& key = image.plan().items()[position].key;
    const bool is_news = keys_ ? !keys_->contains(key_hash(key)) : image.has_diverged();
    if (keys.insert(key_hash(key)).second && is_news) {
      newly.push_back(key);
    }
  }
  const bool had_earlier_step = std::exchange(keys_, std::move(keys)).has_value();
  if (newly.empty()) {
    return std::nullopt;
  }
  return fmt::format(
      "step {} has NaNs in '{}'{}{}", save.step, newly.front(),
      newly.size() > 1 ? fmt::format(" and {} more", newly.size() - 1) : "",
      had_earlier_step ? ", which had none; the last step without them is kept" : "");
}

}  // namespace stoker::checkpoint
