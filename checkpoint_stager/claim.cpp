#include "checkpoint_stager/claim.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <thread>

#include "checkpoint_stager/writer_lease.h"
#include "common/clock.h"
#include "common/digest.h"
#include "common/random.h"
#include "common/sync_parents.h"
#include "common/text.h"
#include "services/object_store/url.h"

namespace stoker::checkpoint {
namespace {

constexpr std::string_view kIdName = "id";
constexpr std::string_view kLockSuffix = ".writer";
/// A writer that has just died or been dropped keeps its lock until its stager hears of it.
constexpr Duration kLockPatience = 1s;
constexpr Duration kLockPause = 20ms;

Error deleted(const Path& directory) {
  return fail(Code::kNotFound, "{} was deleted or replaced", directory);
}

Error taken() {
  return fail(Code::kAlreadyExists,
              "another job is saving there; stop it or close its checkpointer, or use another "
              "directory");
}

/// Every rank of an attempt makes the same id, so they need no way to choose one.
Result<Claim> claim_prefix(FileSystem& files, const Path& prefix, const std::string& attempt,
                           std::string id) {
  STOKER_ASSIGN(const bool is_taken, has_other_writer(files, prefix, attempt));
  if (is_taken) {
    return taken();
  }
  if (id.empty()) {
    id = Digest::of(attempt).hex().substr(0, 32);
    STOKER_TRY(
        files.replace(prefix / kControlName / kIdName, bytes_of(id + "\n"), Durability::kSynced));
  }
  STOKER_ASSIGN(std::vector<Step> steps, list_stored_steps(files, prefix));
  return Claim{std::move(id), nullptr, std::move(steps)};
}

/// The control folder appears whole or not at all, and of several ranks' only one appears.
Result<std::string> create_id(FileSystem& files, const Path& directory) {
  const Path draft = directory / fmt::format("{}-{}", kControlName, random_hex(8));
  const Path control = directory / kControlName;
  const std::string id = random_hex(16) + "\n";
  STOKER_TRY(files.make_directories(directory));
  STOKER_TRY(sync_parents(files, directory));  // First, since whoever finds an id relies on it.
  STOKER_TRY(files.make_directories(draft));
  Status made = files.replace(draft / kIdName, bytes_of(id), Durability::kSynced);
  if (made) {
    made = files.rename(draft, control);
  }
  (void)files.remove(draft);
  STOKER_ASSIGN(std::string winner, read_directory_id(files, directory));
  if (winner.empty()) {
    // Someone has removed or emptied the id, and left its folder.
    if (!made && made.error().code != Code::kAlreadyExists) {
      return made.error();
    }
    STOKER_TRY(files.replace(control / kIdName, bytes_of(id), Durability::kSynced));
    winner = trim(id);
  }
  STOKER_TRY(files.sync_directory(directory));
  return winner;
}

/// Null if another attempt is live. Each takes its own lock before it looks for others', so two
/// can never both succeed.
Result<std::shared_ptr<Fd>> try_lock(FileSystem& files, const Path& control,
                                     const std::string& attempt) {
  const std::string own_name = attempt + std::string(kLockSuffix);
  STOKER_TRY(files.open(control / own_name, OpenMode::kCreate, Caching::kBuffered));
  const auto own = std::make_shared<Fd>(::open((control / own_name).c_str(), O_RDWR | O_CLOEXEC));
  const bool locked = ::flock(own->get(), LOCK_SH | LOCK_NB) == 0 || errno != EWOULDBLOCK;
  STOKER_ASSIGN(const std::vector<std::string> names, files.list(control));
  if (!locked || !std::ranges::binary_search(names, own_name)) {
    return nullptr;
  }
  for (const std::string& name : names) {
    if (name.ends_with(kLockSuffix) && name != own_name) {
      const Fd other(::open((control / name).c_str(), O_RDWR | O_CLOEXEC));
      if (::flock(other.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        return nullptr;
      }
      (void)files.remove(control / name);
    }
  }
  return own;
}

}  // namespace

Result<std::string> read_directory_id(FileSystem& files, const Path& directory) {
  const Result<std::string> text =
      read_file(files, directory / kControlName / kIdName, kibibytes(1));
  if (!text) {
    return text.error().code == Code::kNotFound ? Result<std::string>("") : text.error();
  }
  return std::string(trim(*text));
}

Status check_still_there(FileSystem& files, const Destination& destination) {
  if (destination.stands_alone()) {
    const Result<FileInfo> info = files.info(destination.target);
    return !info && info.error().code == Code::kNotFound ? deleted(destination.target) : Status();
  }
  STOKER_ASSIGN(const std::string id, read_directory_id(files, destination.parent()));
  return id == destination.directory_id ? Status() : deleted(destination.parent());
}

Result<Claim> claim_directory(FileSystem& files, const Path& directory, const std::string& attempt,
                              const std::string& required_id) {
  Claim claim;
  STOKER_ASSIGN(claim.directory_id, read_directory_id(files, directory));
  if (!required_id.empty() && claim.directory_id != required_id) {
    return deleted(directory);
  }
  if (s3::is_url(directory)) {
    return claim_prefix(files, directory, attempt, claim.directory_id);
  }
  if (claim.directory_id.empty()) {
    STOKER_ASSIGN(claim.directory_id, create_id(files, directory));
  }
  for (const Deadline patience = Deadline::after(kLockPatience);;) {
    STOKER_ASSIGN(claim.lock, try_lock(files, directory / kControlName, attempt));
    if (claim.lock) {
      break;
    }
    if (patience.expired()) {
      return taken();
    }
    std::this_thread::sleep_for(kLockPause);
  }
  STOKER_ASSIGN(claim.steps, list_stored_steps(files, directory));
  return claim;
}

}  // namespace stoker::checkpoint
