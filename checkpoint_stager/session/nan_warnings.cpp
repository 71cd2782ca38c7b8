#include "checkpoint_stager/session/nan_warnings.h"

#include "services/contracts/checkpoint/nans.h"

namespace stoker::checkpoint {

void NanWarnings::start_from(std::span<const uint32_t> keys) {
  if (!keys_) {
    keys_.emplace(keys.begin(), keys.end());
  }
}

std::optional<std::string> NanWarnings::compare(const SaveInfo& save, const Image& image) {
  return compare(save, image.plan().items(), image.items_with_nans(), image.has_diverged());
}

std::optional<std::string> NanWarnings::compare(const Part& part) {
  std::vector<size_t> with_nans;
  for (size_t i = 0; i < part.items.size(); ++i) {
    if (part.layout.records[i].has_nan && !part.items[i].alias_of) {
      with_nans.push_back(i);
    }
  }
  return compare(part.save, part.items, with_nans, summarize_nans({&part, 1}).has_diverged);
}

std::optional<std::string> NanWarnings::compare(const SaveInfo& save, std::span<const Item> items,
                                                std::span<const size_t> with_nans,
                                                bool has_diverged) {
  // Saves are scanned on several threads, so an older one may finish last.
  if (save.sequence < sequence_) {
    return std::nullopt;
  }
  sequence_ = save.sequence;
  std::set<uint32_t> keys;
  std::vector<std::string_view> newly;
  for (const size_t position : with_nans) {
    const std::string& key = items[position].key;
    const bool is_news = keys_ ? !keys_->contains(key_hash(key)) : has_diverged;
    if (keys.insert(key_hash(key)).second && is_news) {
      newly.push_back(key);
    }
  }
  const bool had_earlier_step = std::exchange(keys_, std::move(keys)).has_value();
  const bool is_saved_again = std::exchange(step_, save.step) == save.step;
  if (newly.empty()) {
    return std::nullopt;
  }
  return fmt::format("step {} has NaNs in '{}'{}{}", save.step, newly.front(),
                     newly.size() > 1 ? fmt::format(" and {} more", newly.size() - 1) : "",
                     !had_earlier_step ? ""
                     : is_saved_again  ? ", which had none"
                                       : ", which had none; the last step without them is kept");
}

}  // namespace stoker::checkpoint
