#include "checkpoint_stager/sharing/shared_damage.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/steps.h"
#include "services/host/log.h"

namespace stoker::checkpoint {
namespace {

constexpr uint64_t kCheckedAtOnce = mebibytes(2).count;

/// A record keeps these in every step that shares it.
using RecordKey = std::tuple<uint64_t, uint64_t, uint32_t>;

RecordKey key_of(const Record& record) {
  return {record.offset, record.length, record.payload.crc};
}

Result<bool> is_record_damaged(FileSystem& files, const Path& path, uint64_t file_size,
                               const Record& record, uint32_t expected_crc) {
  STOKER_ASSIGN(const auto file, files.open(path, OpenMode::kRead, Caching::kBuffered));
  STOKER_ASSIGN(const Bytes size, file->size());
  if (size.count < file_size) {
    return true;
  }
  std::vector<std::byte> piece;
  uint32_t crc = 0;
  for (uint64_t done = 0; done < record.length; done += piece.size()) {
    piece.resize(std::min(kCheckedAtOnce, record.length - done));
    STOKER_TRY(file->read_at(record.offset + done, piece));
    crc = crc32(piece, crc);
  }
  return crc != expected_crc;
}

/// Returns what is wrong with the first damaged one of the suspects that the step uses.
std::optional<std::string> find_damaged_record(FileSystem& files, const Step& step, uint32_t rank,
                                               const std::map<RecordKey, uint32_t>& suspects) {
  const Result<Part> part = read_index(files, step.path, step.save, rank);
  for (size_t i = 0; part && i < part->items.size(); ++i) {
    const Record& record = part->layout.records[i];
    const auto suspect = suspects.find(key_of(record));
    if (suspect == suspects.end()) {
      continue;
    }
    const DataFile& file = part->files[record.file];
    const Path path = step.path / part_file_name(step.save, rank, file.suffix);
    const Result<bool> is_damaged =
        is_record_damaged(files, path, file.size, record, suspect->second);
    if (is_damaged && *is_damaged) {
      return fmt::format("{} is cut short or fails its checksum at '{}'", path, part->items[i].key);
    }
  }
  return std::nullopt;
}

}  // namespace

size_t mark_damaged_steps(FileSystem& files, const Path& directory, uint32_t rank,
                          std::span<const ExpectedFile::Entry> suspects) {
  std::map<RecordKey, uint32_t> crcs;
  for (const auto& [record, crc] : suspects) {
    crcs[key_of(record)] = crc;
  }
  const Result<Listing> listing = list_directory(files, directory, StepNames::kOwn);
  if (!listing) {
    log::warning("cannot look for damaged steps: {}", listing.error().message);
    return 0;
  }
  size_t marked = 0;
  for (const Step& step : listing->steps) {
    if (step.status != StepStatus::kCommitted) {
      continue;
    }
    if (const auto problem = find_damaged_record(files, step, rank, crcs)) {
      log::error("step {} is damaged: {}", step.save.step, *problem);
      record_damage(files, step, true);
      ++marked;
    }
  }
  return marked;
}

}  // namespace stoker::checkpoint
