#include "checkpoint_stager/sharing/split.h"

#include <algorithm>
#include <functional>
#include <unordered_map>

namespace stoker::checkpoint {
namespace {

constexpr size_t kMostSharedFiles = 16;
/// A split must spare at least one byte in this many.
constexpr uint64_t kLeastGain = 16;

bool is_worth_sparing(uint64_t spared, uint64_t total) {
  return spared >= kLeastShared.count && spared >= total / kLeastGain;
}

bool is_worth_sharing(uint64_t used, uint64_t file_size) {
  return used >= kLeastShared.count && 2 * used >= file_size;
}

/// Returns for each item the earlier record that probably has its bytes, or null. No record is
/// given to two items, so that equal tensors, such as those that are all zeros, keep their places.
std::vector<const Record*> match_records(const StoredPart& earlier, std::span<const Item> items,
                                         const Layout& in_slot) {
  std::vector<const Record*> matches(items.size());
  std::unordered_map<uint64_t, size_t> taken;
  for (size_t i = 0; i < items.size(); ++i) {
    if (!items[i].is_tensor() || items[i].alias_of) {
      continue;
    }
    const Payload& payload = in_slot.records[i].payload;
    const uint64_t print = fingerprint(items[i], payload.crc);
    const std::span<const StoredPart::Tensor> alike = earlier.find(print);
    if (const size_t next = alike.empty() ? 0 : taken[print]++;
        next < alike.size() && alike[next].record.payload.size == payload.size) {
      matches[i] = &alike[next].record;
    }
  }
  return matches;
}

/// Returns the numbers of the earlier files to share, with the most useful first.
std::vector<uint32_t> choose_files(const StoredPart& earlier,
                                   std::span<const Record* const> matches) {
  std::vector<uint64_t> used(earlier.files.size());
  for (const Record* match : matches) {
    if (match != nullptr) {
      used[match->file] += match->length;
    }
  }
  std::vector<uint32_t> chosen;
  for (uint32_t file = 0; file < used.size(); ++file) {
    if (is_worth_sharing(used[file], earlier.files[file].size)) {
      chosen.push_back(file);
    }
  }
  std::ranges::stable_sort(chosen, std::greater(), [&](uint32_t file) { return used[file]; });
  chosen.resize(std::min(chosen.size(), kMostSharedFiles));
  return chosen;
}

/// Adds to a file a range of the slot that lies beyond all earlier ones, and returns its offset in
/// the file.
uint64_t append_range(Split::Written& file, uint64_t offset, uint64_t length) {
  const uint64_t page = offset / kDirectAlignment * kDirectAlignment;
  const uint64_t padding = -file.size % kDirectAlignment;
  if (file.runs.empty()) {
    file.runs.push_back({page, 0});
  } else if (Split::Written::Run& last = file.runs.back();
             page > last.offset + last.size + padding) {
    last.size += padding;
    file.size += padding;
    file.runs.push_back({page, 0});
  }
  Split::Written::Run& run = file.runs.back();
  const uint64_t start = file.size - run.size;
  run.size = offset + length - run.offset;
  file.size = start + run.size;
  return start + (offset - run.offset);
}

/// Lays those items out in a new file, and notes in `layout` where each one went.
Split::Written pack(std::vector<size_t> items, uint32_t number, const Layout& in_slot,
                    Layout& layout) {
  std::ranges::sort(items, {}, [&](size_t item) {
    return std::pair(in_slot.records[item].offset, in_slot.records[item].length);
  });
  Split::Written file;
  for (const size_t item : items) {
    const Record& from = in_slot.records[item];
    Record& to = layout.records[item];
    to.file = number;
    to.offset = append_range(file, from.offset, from.length);
    to.payload.offset = to.offset + (from.payload.offset - from.offset);
  }
  return file;
}

uint64_t total_length(std::span<const size_t> items, const Layout& layout) {
  uint64_t total = 0;
  for (const size_t item : items) {
    total += layout.records[item].length;
  }
  return total;
}

}  // namespace

bool may_split(const StoredPart& earlier, const Plan& plan, const Checksums& checksums,
               bool expects_unchanged) {
  uint64_t unchanged = 0;
  uint64_t total = 0;
  size_t tensor = 0;
  for (const Item& item : plan.items()) {
    if (!item.is_tensor()) {
      continue;
    }
    const int64_t crc = tensor < checksums.size() ? checksums[tensor] : kNoChecksum;
    const uint64_t size = plan.tensors()[tensor++].size;
    total += size;
    if (crc == kNoChecksum ? expects_unchanged
                           : !earlier.find(fingerprint(item, static_cast<uint32_t>(crc))).empty()) {
      unchanged += size;
    }
  }
  return is_worth_sparing(unchanged, total);
}

std::optional<Split> plan_split(const StoredPart& earlier, std::span<const Item> items,
                                const Layout& in_slot) {
  const std::vector<const Record*> matches = match_records(earlier, items, in_slot);
  Split split{.shared = choose_files(earlier, matches), .layout = in_slot};
  std::vector<size_t> changed;
  std::vector<size_t> unchanged;
  std::vector<size_t> shared;
  for (size_t i = 0; i < items.size(); ++i) {
    if (matches[i] != nullptr) {
      (std::ranges::count(split.shared, matches[i]->file) != 0 ? shared : unchanged).push_back(i);
    } else if (!items[i].alias_of) {
      changed.push_back(i);
    }
  }

  split.written = {{}, pack(unchanged, 1, in_slot, split.layout)};
  const uint64_t unchanged_size = total_length(unchanged, in_slot);
  if (!is_worth_sharing(unchanged_size, split.written[1].size) ||
      !is_worth_sparing(unchanged_size, unchanged_size + total_length(changed, in_slot))) {
    changed.insert(changed.end(), unchanged.begin(), unchanged.end());
    split.written.pop_back();
  }
  Split::Written& first = split.written[0];
  first = pack(std::move(changed), 0, in_slot, split.layout);
  split.layout.structure.offset =
      append_range(first, in_slot.structure.offset, in_slot.structure.size);
  if (!is_worth_sparing(in_slot.size - first.size, in_slot.size) ||
      split.written.size() + split.shared.size() == 1) {
    return std::nullopt;
  }

  for (const size_t item : shared) {
    const auto position = std::ranges::find(split.shared, matches[item]->file);
    Record& record = split.layout.records[item] = *matches[item];
    record.has_nan = false;
    record.file = static_cast<uint32_t>(split.written.size() + (position - split.shared.begin()));
  }
  for (size_t i = 0; i < items.size(); ++i) {
    split.layout.records[i] = split.layout.records[items[i].alias_of.value_or(i)];
  }
  return split;
}

}  // namespace stoker::checkpoint
