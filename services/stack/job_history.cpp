#include "services/stack/job_history.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "common/random.h"
#include "services/stack/user.h"

namespace stoker {
namespace {

constexpr std::string_view kPublicSuffix = ".json";
constexpr std::string_view kPrivateSuffix = ".private";
constexpr std::string_view kLockSuffix = ".lock";
constexpr mode_t kGroupMayRead = 0640;
constexpr mode_t kOwnerOnly = 0600;

/// After a write, routine ones are skipped for this many times as long as it took.
constexpr int kRestPerWrite = 100;
constexpr Duration kLongestRest = 1min;
/// Where the file system has no locks, a job is live until its record is this old.
constexpr Duration kStaleWithoutLocks = 5min;

Path job_file(const Path& folder, std::string_view id, std::string_view suffix) {
  return folder / fmt::format("{}{}", id, suffix);
}

Path own_job_folder(const Home& home) {
  return home.data_directory(Daemon::kCache).parent_path() / "jobs";
}

/// Returns the system's folder, if this is the default home and its user may write there.
std::optional<Path> shared_job_folder(const Home& home) {
  const Result<Path> usual = default_home_root();
  const Result<Home> system = Home::find(kSystemHome);
  if (!home.is_system() && usual && *usual == home.root() && system &&
      ::access(own_job_folder(*system).c_str(), R_OK | W_OK | X_OK) == 0) {
    return own_job_folder(*system);
  }
  return std::nullopt;
}

Result<Fd> create_job_file(const Path& path, mode_t mode) {
  Fd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!file) {
    return fail_errno("cannot create {}", path);
  }
  // The job's umask must not hide it from the operator. Some file systems have no modes.
  (void)::fchmod(file.get(), mode);
  return file;
}

/// Unlike `FileSystem::replace`, this never lets the file have a wider mode than `mode`.
Status replace_job_file(const Path& path, std::string_view text, mode_t mode) {
  const Path draft = fmt::format("{}.{}.tmp", path, random_hex(8));
  STOKER_ASSIGN(Fd file, create_job_file(draft, mode));
  Status written = write_all(file.get(), bytes_of(text));
  // NFS reports a full disk only when the file is closed.
  if (written && ::close(file.release()) != 0) {
    written = fail_errno("cannot write {}", path);
  }
  if (written) {
    written = local_file_system().rename(draft, path);
  }
  if (!written) {
    ::unlink(draft.c_str());
  }
  return written;
}

struct OpenJobFile {
  Fd file;
  struct stat status{};
};

/// Opens a file in a folder that other users may write to, so it follows no link and waits for no
/// pipe.
Result<OpenJobFile> open_job_file(const Path& path) {
  OpenJobFile opened{Fd(::open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC))};
  if (!opened.file || ::fstat(opened.file.get(), &opened.status) != 0) {
    return fail_errno("cannot open {}", path);
  }
  if (!S_ISREG(opened.status.st_mode) ||
      std::cmp_greater(opened.status.st_size, job::kLargestRecordFile.count)) {
    return fail(Code::kCorrupt, "{} is not a job's record", path);
  }
  return opened;
}

struct OwnedText {
  uid_t owner;
  std::string text;
};

Result<OwnedText> read_job_file(const Path& path) {
  STOKER_ASSIGN(const OpenJobFile opened, open_job_file(path));
  std::string text(static_cast<std::size_t>(opened.status.st_size), '\0');
  const ssize_t count = TEMP_FAILURE_RETRY(::read(opened.file.get(), text.data(), text.size()));
  if (count < 0) {
    return fail_errno("cannot read {}", path);
  }
  text.resize(static_cast<std::size_t>(count));
  return OwnedText{opened.status.st_uid, std::move(text)};
}

/// A job's lock is a POSIX record lock. Children do not inherit that kind, and it tells the truth
/// across PID namespaces and reboots, which a pid would not.
struct JobLock {
  enum class State : std::uint8_t { kFree, kHeld, kUnknown };
  State state = State::kFree;
  uid_t owner = 0;
};

JobLock inspect_job_lock(const Path& folder, std::string_view id) {
  const auto opened = open_job_file(job_file(folder, id, kLockSuffix));
  if (!opened) {
    return {};
  }
  // Only a write lock stands in the way of a read lock, and only the file's owner can take one.
  struct flock found{.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = 0, .l_len = 0, .l_pid = 0};
  using enum JobLock::State;
  if (::fcntl(opened->file.get(), F_GETLK, &found) != 0) {
    return {kUnknown, opened->status.st_uid};
  }
  return {found.l_type == F_UNLCK ? kFree : kHeld, opened->status.st_uid};
}

/// The caller looks at the lock first. A job writes its last record before it unlocks, so one that
/// ends meanwhile is not taken for killed.
Result<job::StoredJob> read_job(const Path& folder, std::string_view id, const JobLock& lock) {
  const Path path = job_file(folder, id, kPublicSuffix);
  STOKER_ASSIGN(const OwnedText file, read_job_file(path));
  Result<job::StoredJob> stored = job::decode_public(file.text);
  if (!stored) {
    return within(path.native(), stored.error());
  }
  if (stored->record.id != id) {
    return fail(Code::kCorrupt, "{} is the record of another job", path);
  }
  stored->record.user = file.owner;
  const bool is_fresh = SystemClock().wall() - stored->updated_at < kStaleWithoutLocks;
  stored->is_live =
      !stored->record.exit_status && lock.owner == file.owner &&
      (lock.state == JobLock::State::kHeld || (lock.state == JobLock::State::kUnknown && is_fresh));
  if (const auto secrets = read_job_file(job_file(folder, id, kPrivateSuffix));
      secrets && secrets->owner == file.owner) {
    (void)job::decode_private(secrets->text, *stored);
  }
  return stored;
}

void read_job_folder(const Path& folder, WhichJobs which, JobListing& listing) {
  const auto note = [&listing](const Error& error) {
    // No job has made the folder yet, or a record was removed after the folder was listed.
    if (error.code != Code::kNotFound) {
      listing.problems.push_back(error.message);
    }
  };
  const auto names = local_file_system().list(folder);
  if (!names) {
    note(names.error());
    return;
  }
  const std::string_view suffix = which == WhichJobs::kLive ? kLockSuffix : kPublicSuffix;
  for (const std::string_view name : *names) {
    if (!name.ends_with(suffix)) {
      continue;
    }
    const std::string_view id = name.substr(0, name.size() - suffix.size());
    const JobLock lock = inspect_job_lock(folder, id);
    if (which == WhichJobs::kLive && lock.state == JobLock::State::kFree) {
      continue;
    }
    if (auto stored = read_job(folder, id, lock); !stored) {
      note(stored.error());
    } else if (which == WhichJobs::kAll || stored->is_live) {
      listing.jobs.push_back(*std::move(stored));
    }
  }
}

/// Removes this user's oldest ended jobs, to make room for one more. Damaged records and drafts go
/// in their turn.
void remove_old_jobs(const Path& folder) {
  struct Files {
    std::string id;
    std::pair<time_t, std::int64_t> modified_at;
    std::vector<Path> paths;
  };
  const auto names = local_file_system().list(folder);
  if (!names || names->size() < kMostJobsKept) {
    return;
  }
  std::vector<Files> jobs;
  for (const std::string& name : *names) {
    struct stat status{};
    if (::lstat((folder / name).c_str(), &status) != 0 || status.st_uid != ::geteuid()) {
      continue;
    }
    // The names are sorted, so a job's files are next to each other.
    if (const std::string id = name.substr(0, name.find('.'));
        jobs.empty() || jobs.back().id != id) {
      jobs.push_back({id, {}, {}});
    }
    jobs.back().modified_at =
        std::max(jobs.back().modified_at, {status.st_mtim.tv_sec, status.st_mtim.tv_nsec});
    jobs.back().paths.push_back(folder / name);
  }
  std::ranges::sort(jobs, std::greater(), &Files::modified_at);
  for (std::size_t index = kMostJobsKept - 1; index < jobs.size(); ++index) {
    if (inspect_job_lock(folder, jobs[index].id).state != JobLock::State::kHeld) {
      for (const Path& path : jobs[index].paths) {
        ::unlink(path.c_str());
      }
    }
  }
}

}  // namespace

JobPublisher::JobPublisher(const Home& home) : home_(home) {}

Status JobPublisher::publish(const job::JobRecord& job) {
  if (!is_urgent(job) && !next_write_.expired()) {
    return {};
  }
  const Instant began = SystemClock().now();
  const bool is_first = folder_.empty();
  take_newest(job);
  const Status written = write();
  // The first write also makes the folder and prunes it, so it says little about the next.
  const Duration rest = is_first ? Duration() : (SystemClock().now() - began) * kRestPerWrite;
  next_write_ = Deadline::after(std::min(rest, kLongestRest));
  if (written || std::exchange(has_failed_, true)) {
    return {};
  }
  return within("`stoker jobs` may not show this job", written.error());
}

bool JobPublisher::is_urgent(const job::JobRecord& job) const {
  const job::JobRecord& last = stored_.record;
  return job.attempts.size() != stored_.earlier.attempts + last.attempts.size() ||
         (!job.attempts.empty() && job.attempts.back().cause != last.attempts.back().cause) ||
         job.is_hung != last.is_hung || job.exit_status != last.exit_status ||
         job.last_step_at.has_value() != last.last_step_at.has_value();
}

void JobPublisher::take_newest(const job::JobRecord& job) {
  const std::span attempts(job.attempts);
  const auto kept = attempts.last(std::min(attempts.size(), job::kMostAttemptsKept));
  stored_.earlier.add(
      attempts.first(attempts.size() - kept.size()).subspan(stored_.earlier.attempts));
  stored_.record = {.id = job.id,
                    .name = job.name,
                    .user = job.user,
                    .pid = job.pid,
                    .command = job.command,
                    .began = job.began,
                    .last_step_at = job.last_step_at,
                    .is_hung = job.is_hung,
                    .exit_status = job.exit_status,
                    .gave_up = job.gave_up,
                    .attempts = {kept.begin(), kept.end()}};
  stored_.updated_at = SystemClock().wall();
}

Status JobPublisher::write() {
  if (folder_.empty()) {
    const std::optional<Path> shared = shared_job_folder(home_);
    if (!shared && !home_.is_system()) {
      STOKER_TRY(home_.create());
      STOKER_TRY(local_file_system().make_directories(own_job_folder(home_)));
    }
    folder_ = shared.value_or(own_job_folder(home_));
    remove_old_jobs(folder_);
  }
  const std::string& id = stored_.record.id;
  if (struct stat status{}; ::fstat(lock_.get(), &status) != 0 || status.st_nlink == 0) {
    // This is the first write, or someone has emptied the folder.
    STOKER_TRY(lock());
    private_text_.clear();
  }
  if (std::string text = job::encode_private(stored_); text != private_text_) {
    STOKER_TRY(replace_job_file(job_file(folder_, id, kPrivateSuffix), text, kOwnerOnly));
    private_text_ = std::move(text);
  }
  STOKER_TRY(replace_job_file(job_file(folder_, id, kPublicSuffix), job::encode_public(stored_),
                              kGroupMayRead));
  if (stored_.record.exit_status) {
    lock_.reset();
    ::unlink(job_file(folder_, id, kLockSuffix).c_str());
  }
  return {};
}

Status JobPublisher::lock() {
  STOKER_ASSIGN(lock_,
                create_job_file(job_file(folder_, stored_.record.id, kLockSuffix), kGroupMayRead));
  const struct flock whole{
      .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = 0, .l_len = 0, .l_pid = 0};
  // Where the file system has no locks, readers go by the record's age.
  (void)::fcntl(lock_.get(), F_SETLK, &whole);
  return {};
}

JobListing read_jobs(const Home& home, WhichJobs which) {
  JobListing listing;
  read_job_folder(own_job_folder(home), which, listing);
  if (const std::optional<Path> shared = shared_job_folder(home)) {
    read_job_folder(*shared, which, listing);
  }
  std::ranges::stable_sort(listing.jobs, std::greater(),
                           [](const job::StoredJob& stored) { return stored.record.began; });
  return listing;
}

}  // namespace stoker
