#include "checkpoint_stager/storage/notices.h"

#include <algorithm>
#include <array>
#include <condition_variable>
#include <map>

#include "common/catching.h"
#include "common/text.h"
#include "services/contracts/checkpoint/file_names.h"

namespace stoker::checkpoint {
namespace {

constexpr std::string_view kFailedSuffix = ".failed";
constexpr std::string_view kSkippedSuffix = ".skipped";
constexpr std::string_view kGoneSuffix = ".gone";
constexpr std::string_view kTurnSuffix = ".committing";
constexpr std::string_view kResignedSuffix = ".resigned";
constexpr std::array kNoticeSuffixes = {kFailedSuffix, kSkippedSuffix, kGoneSuffix, kTurnSuffix,
                                        kResignedSuffix};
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
      if (parsed && std::ranges::count(kNoticeSuffixes, parsed->suffix) != 0) {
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
    if ((name.suffix == kFailedSuffix || name.suffix == kSkippedSuffix) && name.of(save)) {
      return Refusal{read_error(files, notice), name.suffix == kSkippedSuffix};
    }
    if (name.suffix == kGoneSuffix && name.attempt == save.attempt &&
        name.sequence <= save.sequence) {
      departure = departure_of(name.rank);
    }
  }
  return departure;
}

void post_resignation(FileSystem& files, const Path& notices, const PartName& part) {
  post(files, notices / part_file_name(part.save, part.rank, kResignedSuffix), "");
}

bool has_bad_news(FileSystem& files, const Path& notices, const SaveInfo& save) {
  return std::ranges::any_of(list_notices(files, notices), [&](const Notice& notice) {
    const PartFileName& name = notice.name;
    return name.suffix == kGoneSuffix
               ? name.attempt == save.attempt && name.sequence <= save.sequence
               : name.suffix != kTurnSuffix && name.of(save);
  });
}

// A stager posts its notice and then looks for others', so two do not both go on. If several post
// at once, all but the lowest rank withdraw.
CommitTurn::CommitTurn(FileSystem& files, const Path& notices, const PartName& part, Terms terms,
                       const std::function<bool()>& is_needless)
    : files_(files), path_(notices / part_file_name(part.save, part.rank, kTurnSuffix)) {
  struct Rival {
    Instant first_seen;
    Instant changed;
    std::string text = {};
  };
  std::map<uint32_t, Rival> rivals;
  const auto is_live = [&](const Notice& notice, Instant now) {
    Rival& rival = rivals.try_emplace(notice.name.rank, Rival{now, now}).first->second;
    if (const Result<std::string> text = read_file(files, notice.path, kMaxNoticeSize);
        text && std::exchange(rival.text, *text) != *text) {
      rival.changed = now;
    }
    return now - rival.changed < terms.silence && now - rival.first_seen < terms.longest;
  };
  for (const Instant began = SystemClock().now();;) {
    const Instant now = SystemClock().now();
    std::optional<uint32_t> lowest_rival;
    for (const Notice& notice : list_notices(files, notices)) {
      const PartFileName& name = notice.name;
      if (name.suffix == kTurnSuffix && name.of(part.save) && name.rank != part.rank &&
          name.rank < lowest_rival.value_or(UINT32_MAX) && is_live(notice, now)) {
        lowest_rival = name.rank;
      }
    }
    if (is_needless()) {
      withdraw();
      return;
    }
    if (!lowest_rival) {
      if (std::exchange(is_posted_, true)) {
        break;
      }
      post(files, path_, "");
      continue;
    }
    if (*lowest_rival < part.rank) {
      withdraw();
    }
    std::this_thread::sleep_for(std::clamp<Duration>((now - began) / 8, 2ms, 1s));
  }
  // If the system refuses the thread, another stager may repeat the commit.
  (void)catching([&] {
    renewer_ = std::jthread([this, period = terms.silence / 4](const std::stop_token& stop) {
      run_or_report([&] { renew_until_stopped(stop, period); });
    });
  });
}

void CommitTurn::renew_until_stopped(const std::stop_token& stop, Duration period) {
  std::mutex mutex;
  std::condition_variable_any never;
  std::unique_lock lock(mutex);
  for (uint64_t count = 1;
       !never.wait_for(lock, stop, period, [&] { return stop.stop_requested(); }); ++count) {
    post(files_, path_, std::to_string(count));
  }
}

void CommitTurn::withdraw() {
  renewer_ = {};
  if (std::exchange(is_posted_, false)) {
    (void)catching([this] { return files_.remove(path_); });
  }
}

void remove_stale_notices(FileSystem& files, const Path& notices, const SaveInfo& committed) {
  for (const auto& [path, name] : list_notices(files, notices)) {
    if (name.attempt != committed.attempt || name.sequence + kSavesToOutlast < committed.sequence) {
      (void)files.remove(path);
    }
  }
}

}  // namespace stoker::checkpoint
