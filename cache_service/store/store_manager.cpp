#include "cache_service/store/store_manager.h"

#include <algorithm>

#include "cache_service/store/rebuild.h"
#include "common/catching.h"
#include "common/files/sync_parents.h"
#include "common/random.h"
#include "services/host/log.h"

namespace stoker::cache {
namespace {

using Condition = Database::Condition;
using Mode = Database::Mode;

/// The format's version is in the directory's name, so a release never opens a store that it cannot
/// read.
constexpr std::string_view kStoreName = "store-v1";
constexpr std::string_view kDamagedPrefix = "damaged-v1-";
constexpr Duration kMaintenancePeriod = 1s;
/// How long a put waits for compaction to catch up before it is refused.
constexpr Duration kLongestThrottle = 1s;
constexpr int kOpenAttempts = 3;

}  // namespace

StoreManager::StoreManager(Options options)
    : options_(std::move(options)),
      store_directory_(options_.directory / kStoreName),
      size_cap_(options_.size_cap) {}

Result<std::unique_ptr<StoreManager>> StoreManager::open(Options options) {
  STOKER_TRY(options.files.make_directories(options.directory));
  std::unique_ptr<StoreManager> store_manager(new StoreManager(std::move(options)));
  const Status opened = store_manager->open_store();
  // Failing to open is fatal, unless the volume is full. Then the background thread keeps trying.
  if (!store_manager->store_ && store_manager->check_space({})) {
    return opened.error();
  }
  store_manager->set_health(opened);
  store_manager->rebuilding_ = !store_manager->damaged_stores().empty();
  store_manager->thread_ =
      std::jthread([self = store_manager.get()](const std::stop_token& stop) { self->run(stop); });
  return store_manager;
}

StoreManager::~StoreManager() {
  thread_.request_stop();
  interrupt();
}

void StoreManager::interrupt() {
  if (const auto store = read()) {
    (*store)->database().interrupt();
  }
}

Result<StoreManager::Access> StoreManager::read() {
  Access access;
  {
    const std::scoped_lock turn(entry_mutex_);
    access.lock_ = std::shared_lock(store_mutex_);
  }
  if (!store_) {
    const Status why = health();
    return why ? fail(Code::kStorageError, "the cache store is not open") : why.error();
  }
  access.store_ = store_.get();
  return access;
}

Result<StoreManager::Access> StoreManager::write() {
  if (auto store = read(); store && (*store)->database().condition() == Condition::kHealthy) {
    return store;
  }
  const Status recovered = recover();
  set_health(recovered);
  STOKER_TRY(recovered);
  return read();
}

Result<Store::PutResult> StoreManager::put(const PutItem& put) {
  const auto room = wait_for_room(Bytes{put.value.size()});
  if (room) {
    return (*room)->put(put);
  }
  // Nothing can be written now. If the key already has a value, the caller must still learn of it,
  // because all clients have to agree on a key's first value.
  if (const auto store = read(); store && !put.replace && !put.pin) {
    const auto entry = (*store)->find(address_of(put.key));
    if (entry && *entry) {
      return (*entry)->digest == Digest::of(put.value) ? Store::PutResult::kSame
                                                       : Store::PutResult::kLost;
    }
  }
  return room.error();
}

Result<StoreManager::Access> StoreManager::wait_for_room(Bytes incoming) {
  if (const Status space = check_space(incoming); !space) {
    set_health(check_space({}));
    return space.error();
  }
  const auto give_up = std::chrono::steady_clock::now() + kLongestThrottle;
  while (true) {
    std::uint64_t round = 0;
    {
      const std::scoped_lock lock(mutex_);
      round = maintenance_rounds_;
    }
    {
      STOKER_ASSIGN(Access store, write());
      if (!store->wants_reclaim()) {
        return store;
      }
      wake();
      const Totals totals = store->totals();
      // While compaction catches up, the files may exceed the cap by an eighth. Beyond that, puts
      // wait.
      if ((totals.stored_size + totals.garbage).count <= size_cap().count / 8 * 9) {
        return store;
      }
    }
    std::unique_lock lock(mutex_);
    if (!changed_.wait_until(lock, give_up, [&] { return maintenance_rounds_ != round; })) {
      return fail(Code::kOverloaded,
                  "the cache in {} is being filled faster than it can free disk; try again, or "
                  "raise cache.size_cap",
                  options_.directory);
    }
  }
}

Status StoreManager::wipe() {
  const std::scoped_lock lock(recovery_mutex_);
  const auto exclusive = close();
  const Status removed = options_.files.remove(store_directory_);
  const Status opened = open_store();
  set_health(opened);
  return removed ? opened : removed;
}

void StoreManager::set_size_cap(Bytes cap) {
  size_cap_ = cap;
  wake();
}

Status StoreManager::health() const {
  const std::scoped_lock lock(mutex_);
  return health_;
}

Bytes StoreManager::disk_usage() const {
  Bytes total;
  if (const auto names = options_.files.list(store_directory_)) {
    for (const std::string& name : *names) {
      if (const auto info = options_.files.info(store_directory_ / name)) {
        total += info->size;
      }
    }
  }
  return total;
}

Database::Options StoreManager::database_options(const Path& directory) const {
  return {directory, size_cap_, options_.environment};
}

Status StoreManager::check_space(Bytes incoming) const {
  std::error_code error;
  const auto space = std::filesystem::space(options_.directory, error);
  if (error || space.capacity == 0) {
    return {};
  }
  // Some space is kept free for checkpoints on the same volume, and for compaction, which needs
  // space in order to free any. The value counts twice: it is in the write-ahead log as well as in
  // a blob file until that log is deleted.
  const Bytes needed = std::min(mebibytes(256), Bytes{space.capacity / 32}) + incoming + incoming;
  if (Bytes{space.available} < needed) {
    return fail(Code::kStorageError,
                "the volume of {} has {} free and the cache needs {} to store more; free some "
                "space, or run `stoker cache clear` and lower cache.size_cap",
                options_.directory, Bytes{space.available}, needed);
  }
  return {};
}

Status StoreManager::recover() {
  const std::scoped_lock lock(recovery_mutex_);
  const Condition condition = store_ ? store_->database().condition() : Condition::kUnwritable;
  if (condition == Condition::kHealthy) {
    return {};
  }
  // The failed store still serves reads, so do not close it until there is space to reopen it.
  STOKER_TRY(check_space({}));
  const Status failure = store_ ? store_->database().failure() : Status();
  const auto exclusive = close();
  if (condition == Condition::kDamaged) {
    STOKER_TRY(set_aside(failure.error()));
  }
  return open_store();
}

std::unique_lock<std::shared_mutex> StoreManager::close() {
  if (store_) {
    store_->database().interrupt();
  }
  const std::scoped_lock turn(entry_mutex_);
  std::unique_lock exclusive(store_mutex_);
  store_.reset();
  return exclusive;
}

Status StoreManager::open_store() {
  const auto open = [&](Mode mode) -> Status {
    STOKER_TRY(options_.files.make_directories(store_directory_));
    if (mode == Mode::kReadWrite) {
      STOKER_TRY(sync_parents(options_.files, store_directory_));
    }
    STOKER_ASSIGN(store_, Store::open(database_options(store_directory_), mode, options_.clock,
                                      options_.on_removal));
    return {};
  };
  const auto damaged = [](const Status& status) {
    return !status && status.error().code == Code::kCorrupt;
  };
  Status opened = open(Mode::kReadWrite);
  // On a network file system, a file that was just renamed can briefly seem to be missing. Try a
  // few times before concluding that the store is damaged.
  for (int attempt = 1; attempt < kOpenAttempts && damaged(opened); ++attempt) {
    std::this_thread::sleep_for(50ms);
    opened = open(Mode::kReadWrite);
  }
  if (damaged(opened)) {
    STOKER_TRY(set_aside(opened.error()));
    opened = open(Mode::kReadWrite);
  }
  if (!opened) {
    (void)open(Mode::kReadOnly);
  }
  return opened;
}

Status StoreManager::set_aside(const Error& why) {
  log::warning("{}; replacing it with what can be salvaged", why.message);
  STOKER_TRY(options_.files.rename(
      store_directory_, options_.directory / (std::string(kDamagedPrefix) + random_hex(4))));
  rebuilding_ = true;
  options_.on_rebuild();
  wake();
  return {};
}

std::vector<Path> StoreManager::damaged_stores() const {
  std::vector<Path> paths;
  if (const auto names = options_.files.list(options_.directory)) {
    for (const std::string& name : *names) {
      if (name.starts_with(kDamagedPrefix)) {
        paths.push_back(options_.directory / name);
      }
    }
  }
  return paths;
}

void StoreManager::run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    const Status kept = catching([&] { return maintain(stop); });
    if (kept || kept.error().code != Code::kCancelled) {
      set_health(kept);
    }
    std::unique_lock lock(mutex_);
    ++maintenance_rounds_;
    changed_.notify_all();
    // After a failure, sleep for the whole period. Otherwise each writer's wake-up would make this
    // thread spin on the same error.
    changed_.wait_for(lock, stop, kMaintenancePeriod, [&] { return woken_ && kept.ok(); });
    woken_ = false;
  }
}

Status StoreManager::maintain(const std::stop_token& stop) {
  STOKER_TRY(recover());
  if (rebuilding_) {
    finish_rebuild(stop);
  }
  STOKER_ASSIGN(const Access store, read());
  store->set_size_cap(size_cap_);
  for (bool more = true; more && !stop.stop_requested();) {
    STOKER_ASSIGN(more, store->maintain());
  }
  if (!stop.stop_requested() &&
      (store->wants_reclaim() || store->database().has_many_small_files())) {
    STOKER_TRY(store->reclaim());
  }
  return check_space({});
}

void StoreManager::finish_rebuild(const std::stop_token& stop) {
  for (const Path& path : damaged_stores()) {
    std::uint64_t kept = 0;
    if (const auto damaged = Store::open(database_options(path), Mode::kReadOnly, options_.clock,
                                         [](std::string_view, Removal) {})) {
      for_each_intact_entry(**damaged, [&](const PutItem& put) {
        const auto store = check_space(Bytes{put.value.size()}) ? write() : Error{};
        if (store) {
          const auto written = (*store)->put(put);
          kept += written && *written == Store::PutResult::kStored ? 1 : 0;
        }
        return store.ok() && !stop.stop_requested();
      });
    }
    if (stop.stop_requested()) {
      return;
    }
    log::info("salvaged {} entries from {}", kept, path);
    if (const Status removed = options_.files.remove(path); !removed) {
      log::warning("{}", removed.error().message);
    }
  }
  rebuilding_ = false;
}

void StoreManager::set_health(const Status& health) {
  const std::scoped_lock lock(mutex_);
  if (health_.ok() && !health.ok()) {
    log::warning("{}", health.error().message);
  } else if (!health_.ok() && health.ok()) {
    log::info("the cache store takes writes again");
  }
  health_ = health;
}

void StoreManager::wake() {
  const std::scoped_lock lock(mutex_);
  woken_ = true;
  changed_.notify_all();
}

}  // namespace stoker::cache
