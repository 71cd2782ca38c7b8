#include "checkpoint_stager/storage/notices.h"

#include "common/text.h"
#include "services/contracts/checkpoint/file_names.h"

namespace stoker::checkpoint {
namespace {

constexpr std::string_view kFailedSuffix = ".failed";
constexpr std::string_view kSkippedSuffix = ".skipped";
constexpr std::string_view kGoneSuffix = ".gone";
constexpr uint64_t kSavesToOutlast = 256;
constexpr Bytes kMaxNoticeSize = kibibytes(64);

struct Notice {
  Path path;
  PartFileName name;
};

std::vector<Notice> list_notices(FileSystem& files, const Path& directory) {
  std::vector<Notice> notices;
  if (const Result<std::vector<std::string>> names = files.list(directory)) {
    for (const std::string& name : *names) {
      const std::optional<PartFileName> parsed = parse_part_file_name(name);
      if (parsed && (parsed->suffix == kFailedSuffix || parsed->suffix == kSkippedSuffix ||
                     parsed->suffix == kGoneSuffix)) {
        notices.push_back({directory / name, *parsed});
      }
    }
  }
  return notices;
}

void post(FileSystem& files, const Path& path, std::string_view text) {
  if (!files.replace(path, bytes_of(text), Durability::kUnsynced)) {
    // A full disk may still have room for an empty file, whose name says enough.
    (void)files.open(path, OpenMode::kCreate, Caching::kBuffered);
  }
}

/// A notice holds the name of the error's code, a space and its message.
Error read_error(FileSystem& files, const Notice& notice) {
  if (const Result<std::string> text = read_file(files, notice.path, kMaxNoticeSize)) {
    for (uint16_t number = 1; number <= static_cast<uint16_t>(kLastCode); ++number) {
      const auto code = static_cast<Code>(number);
      if (const std::string prefix = fmt::format("{} ", name_of(code)); text->starts_with(prefix)) {
        return {code, printable(text->substr(prefix.size()))};
      }
    }
  }
  return fail(Code::kStorageError, "rank {} could not write its part", notice.name.rank);
}

}  // namespace

Refusal departure_of(uint32_t rank) {
  return {fail(Code::kUnavailable, "rank {} died or closed its checkpointer first", rank)};
}

void post_refusal(FileSystem& files, const Path& notices, const SaveInfo& save, uint32_t rank,
                  const Refusal& refusal) {
  post(files,
       notices / part_file_name(save, rank, refusal.skipped ? kSkippedSuffix : kFailedSuffix),
       fmt::format("{} {}", name_of(refusal.error.code), refusal.error.message));
}

void post_departure(FileSystem& files, const Path& notices, const SaveInfo& save, uint32_t rank) {
  post(files, notices / part_file_name(save, rank, kGoneSuffix), "");
}

void withdraw_departure(FileSystem& files, const Path& notices, const std::string& attempt,
                        uint32_t rank) {
  for (const auto& [path, name] : list_notices(files, notices)) {
    if (name.suffix == kGoneSuffix && name.attempt == attempt && name.rank == rank) {
      (void)files.remove(path);
    }
  }
}

std::optional<Refusal> find_refusal(FileSystem& files, const Path& notices, const SaveInfo& save) {
  std::optional<Refusal> departure;
  for (const Notice& notice : list_notices(files, notices)) {
    const PartFileName& name = notice.name;
    if (name.suffix != kGoneSuffix && name.of(save)) {
      return Refusal{read_error(files, notice), name.suffix == kSkippedSuffix};
    }
    if (name.suffix == kGoneSuffix && name.attempt == save.attempt &&
        name.sequence <= save.sequence) {
      departure = departure_of(name.rank);
    }
  }
  return departure;
}

void remove_stale_notices(FileSystem& files, const Path& notices, const SaveInfo& committed) {
  for (const auto& [path, name] : list_notices(files, notices)) {
    if (name.attempt != committed.attempt || name.sequence + kSavesToOutlast < committed.sequence) {
      (void)files.remove(path);
    }
  }
}

}  // namespace stoker::checkpoint
