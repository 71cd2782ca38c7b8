#include "checkpoint_stager/sharing/stored_part.h"

#include <algorithm>
#include <functional>
#include <set>

#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/file_names.h"

namespace stoker::checkpoint {
namespace {

/// The highest steps may be incomplete, or may be the very ones that the job is writing.
constexpr int kMostStepsSearched = 4;

}  // namespace

uint64_t fingerprint(const Item& item, uint32_t crc) {
  const uint32_t type = crc32(item.loads_as, crc32(item.dtype->name));
  const uint32_t form = crc32(std::as_bytes(std::span(item.piece.sizes)), type);
  return (uint64_t{form} << 32U) | crc;
}

StoredPart::StoredPart(Path folder, const SaveInfo& save, uint32_t rank,
                       std::span<const Item> items, const Layout& layout,
                       std::vector<DataFile> files)
    : folder(std::move(folder)),
      save{save.attempt, save.sequence},
      rank(rank),
      files(std::move(files)) {
  for (size_t i = 0; i < items.size(); ++i) {
    if (items[i].is_tensor() && !items[i].alias_of) {
      const Record& record = layout.records[i];
      tensors.push_back({fingerprint(items[i], record.payload.crc), record});
    }
  }
  std::ranges::stable_sort(tensors, {}, &Tensor::fingerprint);
}

std::span<const StoredPart::Tensor> StoredPart::find(uint64_t fingerprint) const {
  return std::ranges::equal_range(tensors, fingerprint, {}, &Tensor::fingerprint);
}

Path StoredPart::path_of(std::string_view suffix) const {
  return folder / part_file_name(save, rank, suffix);
}

std::optional<StoredPart> find_stored_part(FileSystem& files, const Path& directory,
                                           uint32_t rank) {
  const Result<std::vector<std::string>> names = files.list(directory);
  if (!names) {
    return std::nullopt;
  }
  std::set<int64_t, std::greater<>> steps;
  for (const std::string& name : *names) {
    const std::optional<NumberedName> number = parse_numbered_name(name);
    if (number && name == step_directory_name(number->step)) {
      steps.insert(number->step);
    }
  }
  auto step = steps.begin();
  for (int tried = 0; tried < kMostStepsSearched && step != steps.end(); ++tried, ++step) {
    const Path folder = directory / step_directory_name(*step);
    const Result<Manifest> manifest = read_manifest(files, folder);
    if (!manifest) {
      continue;
    }
    if (const Result<Part> part = read_index(files, folder, manifest->save, rank)) {
      return StoredPart(folder, part->save, rank, part->items, part->layout, part->files);
    }
  }
  return std::nullopt;
}

}  // namespace stoker::checkpoint
