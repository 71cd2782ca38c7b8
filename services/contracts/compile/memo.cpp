#include "services/contracts/compile/memo.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <optional>
#include <set>

#include "common/clock.h"
#include "common/random.h"
#include "services/contracts/compile/record.h"

namespace stoker::compile {
namespace {

constexpr std::string_view kTag = "memo 1";
constexpr std::size_t kMostEntries = 1024;
constexpr std::size_t kDigestSize = sizeof(Digest::bytes);

/// A file that changes twice within one tick of its file system's clock keeps the same stamp. So an
/// answer is not remembered if any of its files changed this recently.
constexpr Duration kMinimumFileAge = 2s;
/// This is long enough for one pass over a source's headers to ask about each folder only once.
constexpr Duration kRefreshPeriod = 250ms;

std::int64_t nanoseconds(const statx_timestamp& time) {
  return Duration(std::chrono::seconds(time.tv_sec)).count() + time.tv_nsec;
}

std::string_view raw(const FileStamp& stamp) {
  return text_of(std::as_bytes(std::span(&stamp, 1)));
}

/// Has NFS ask its server about each folder on the way to `path`, outermost first, unless this
/// thread has just done so. NFS forgets the names in a folder that it finds changed.
void refresh_folders_above(std::string_view path) {
  thread_local std::set<std::string, std::less<>> refreshed;
  thread_local Deadline expiry = Deadline::after(kRefreshPeriod);
  if (expiry.expired()) {
    refreshed.clear();
    expiry = Deadline::after(kRefreshPeriod);
  }
  const std::size_t slash = path.rfind('/');
  if (slash == 0 || slash == std::string_view::npos || refreshed.contains(path.substr(0, slash))) {
    return;
  }
  const std::string folder(path.substr(0, slash));
  refresh_folders_above(folder);
  struct statx ignored{};
  ::statx(AT_FDCWD, folder.c_str(), AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &ignored);
  refreshed.insert(folder);
}

/// Returns the answer in a memo file, if the file is intact and all its stamps still match. The
/// file is a record followed by its digest. The record has a field for each stamp and its path,
/// then an empty field, and then the answer's fields.
std::optional<Memo::Answer> load(const Path& file) {
  const auto entry = read_file(local_file_system(), file, mebibytes(64));
  if (!entry || entry->size() < kDigestSize) {
    return std::nullopt;
  }
  const std::string_view record = std::string_view(*entry).substr(0, entry->size() - kDigestSize);
  if (!entry->ends_with(text_of(Digest::of(record).bytes))) {
    return std::nullopt;
  }
  const auto fields = unpack_record(kTag, record);
  if (!fields) {
    return std::nullopt;
  }
  for (auto field = fields->begin(); field != fields->end(); ++field) {
    if (field->size() < sizeof(FileStamp)) {
      return Memo::Answer(field + 1, fields->end());
    }
    if (!field->starts_with(raw(FileStamp::of(std::string(field->substr(sizeof(FileStamp))))))) {
      break;
    }
  }
  return std::nullopt;
}

}  // namespace

bool is_installed(std::string_view path) {
  return path.starts_with("/usr/") || path.find("-packages/") != std::string_view::npos;
}

FileStamp FileStamp::of(const std::string& path) {
  // NFS answers from its attribute cache, and so can miss an edit just made on another host. Force
  // it to ask the server. Asking about each of PyTorch's thousands of headers would take longer
  // than a hit saves, but a package manager replaces files, which shows in their few folders.
  int freshness = AT_STATX_FORCE_SYNC;
  if (is_installed(path)) {
    refresh_folders_above(path);
    freshness = AT_STATX_SYNC_AS_STAT;
  }
  struct statx status{};
  if (::statx(AT_FDCWD, path.c_str(), freshness, STATX_BASIC_STATS, &status) != 0) {
    return {};
  }
  return {.device = makedev(status.stx_dev_major, status.stx_dev_minor),
          .inode = status.stx_ino,
          .mode = status.stx_mode,
          .size = status.stx_size,
          .modified = nanoseconds(status.stx_mtime),
          .changed = nanoseconds(status.stx_ctime)};
}

bool FileStamp::is_file() const { return S_ISREG(mode); }
bool FileStamp::is_directory() const { return S_ISDIR(mode); }

const FileStamp& FileDependencies::watch(const std::string& path) {
  const auto [entry, added] = stamps_.try_emplace(path);
  if (added) {
    entry->second = FileStamp::of(path);
  }
  return entry->second;
}

Result<Digest> FileDependencies::watch_and_digest(const Path& path) {
  watch(path);
  STOKER_ASSIGN(const auto file,
                local_file_system().open(path, OpenMode::kRead, Caching::kBuffered));
  Hasher hasher;
  std::vector<std::byte> chunk(kibibytes(256).count);
  for (std::uint64_t offset = 0, count = chunk.size(); count == chunk.size(); offset += count) {
    STOKER_ASSIGN(count, file->read_at(offset, chunk));
    hasher.update(std::span(chunk).first(count));
  }
  return hasher.finish();
}

Result<Memo::Answer> Memo::get_or_compute(
    const std::vector<std::string>& question,
    const std::function<Result<Answer>(FileDependencies&)>& compute) const {
  FileDependencies dependencies;
  if (directory_.empty()) {
    return compute(dependencies);
  }
  const Path file = directory_ / Digest::of(pack_record(kTag, question)).hex();
  if (auto answer = load(file)) {
    return *std::move(answer);
  }

  const Duration cutoff = SystemClock().wall().time_since_epoch() - kMinimumFileAge;
  STOKER_ASSIGN(Answer answer, compute(dependencies));
  if (!dependencies.untrackable_ &&
      std::ranges::all_of(dependencies.stamps_, [&](const auto& entry) {
        return entry.second.changed < cutoff.count();
      })) {
    store(file, dependencies, answer);
  }
  return answer;
}

void Memo::store(const Path& file, const FileDependencies& dependencies,
                 const Answer& answer) const {
  std::vector<std::string> fields;
  fields.reserve(dependencies.stamps_.size() + 1 + answer.size());
  for (const auto& [path, stamp] : dependencies.stamps_) {
    fields.push_back(std::string(raw(stamp)) + path);
  }
  fields.emplace_back();
  fields.insert(fields.end(), answer.begin(), answer.end());
  std::string entry = pack_record(kTag, fields);
  entry += text_of(Digest::of(entry).bytes);
  FileSystem& files = local_file_system();
  if (files.make_directories(directory_) &&
      files.replace(file, bytes_of(entry), Durability::kUnsynced) && random_u64() % 64 == 0) {
    prune();
  }
}

void Memo::prune() const {
  const auto names = local_file_system().list(directory_);
  if (!names || names->size() <= kMostEntries) {
    return;
  }
  std::multimap<std::int64_t, Path, std::greater<>> newest_first;
  for (const std::string& name : *names) {
    newest_first.emplace(FileStamp::of(directory_ / name).changed, directory_ / name);
  }
  for (auto old = std::next(newest_first.begin(), kMostEntries / 2); old != newest_first.end();
       ++old) {
    std::ignore = local_file_system().remove(old->second);
  }
}

Result<Digest> Memo::digest_of_file(const Path& path) const {
  const auto compute = [&](FileDependencies& dependencies) -> Result<Answer> {
    STOKER_ASSIGN(const Digest digest, dependencies.watch_and_digest(path));
    return Answer{digest.hex()};
  };
  STOKER_ASSIGN(const Answer answer, get_or_compute({"digest", path}, compute));
  return Digest::from_hex(answer.at(0)).value_or(Digest{});
}

}  // namespace stoker::compile
