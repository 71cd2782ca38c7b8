#include "cache_service/store/database.h"

#include <rocksdb/cache.h>
#include <rocksdb/db.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/listener.h>
#include <rocksdb/table.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "cache_service/store/blob_relocation.h"
#include "cache_service/store/rocksdb_memory.h"

namespace stoker::cache {
namespace {

using Condition = Database::Condition;

constexpr std::array kTableNames{"default", "entries", "recency", "fields", "references", "blobs"};
/// This holds the index of about a million entries, and keeps the whole daemon under 512 MiB.
constexpr Bytes kLargestBlockCache = mebibytes(208);
/// An upper bound on the bytes that RocksDB adds to each key and value in a batch.
constexpr std::size_t kRecordOverhead = 32;

Error error_of(const rocksdb::Status& status, const Path& directory) {
  const bool damaged = status.IsCorruption() || status.IsPathNotFound();
  return fail(damaged ? Code::kCorrupt : Code::kStorageError, "the cache store in {} {}: {}",
              directory, damaged ? "is damaged" : "failed", status.ToString());
}

/// Remembers the worst error so far, whether one of our calls or a background thread met it.
class Health final : public rocksdb::EventListener {
 public:
  explicit Health(Path directory) : directory_(std::move(directory)) {}

  Error worsen(const rocksdb::Status& status) {
    Error error = error_of(status, directory_);
    // A missing file does not count as damage yet. The whole directory may have been removed, or a
    // network file system may be lagging. Opening the store again will show which it is.
    const Condition condition =
        status.IsCorruption() ? Condition::kDamaged : Condition::kUnwritable;
    const std::scoped_lock lock(mutex_);
    if (condition > condition_) {
      condition_ = condition;
      failure_ = error;
    }
    return error;
  }
  Condition condition() const { return condition_; }
  Status failure() const {
    const std::scoped_lock lock(mutex_);
    return failure_;
  }

  void OnBackgroundError(rocksdb::BackgroundErrorReason /*reason*/,
                         rocksdb::Status* status) override {
    worsen(*status);
  }
  // RocksDB's own recovery covers only some errors and polls every five seconds, so it is turned
  // off. `StoreManager` reopens the database instead.
  void OnErrorRecoveryBegin(rocksdb::BackgroundErrorReason /*reason*/, rocksdb::Status /*status*/,
                            bool* automatic) override {
    *automatic = false;
  }

 private:
  const Path directory_;
  mutable std::mutex mutex_;
  std::atomic<Condition> condition_ = Condition::kHealthy;
  Status failure_;
};

/// Discards RocksDB's log, which would only fill the volume. Errors reach the daemon's log through
/// `Health`.
class Silence final : public rocksdb::Logger {
 public:
  void Logv(const char* /*format*/, va_list /*arguments*/) override {}
  void Logv(rocksdb::InfoLogLevel /*level*/, const char* /*format*/,
            va_list /*arguments*/) override {}
};

/// The size of the write-ahead log. RocksDB's other buffers and files are scaled from it.
std::uint64_t log_size(Bytes size_cap) {
  return std::clamp(size_cap.count / 32, kibibytes(512).count, mebibytes(64).count);
}

rocksdb::DBOptions database_options(const Database::Options& options, Database::Mode mode) {
  rocksdb::DBOptions out;
  if (options.environment != nullptr) {
    out.env = options.environment;
  }
  out.create_if_missing = mode == Database::Mode::kReadWrite;
  out.create_missing_column_families = out.create_if_missing;
  out.paranoid_checks = mode == Database::Mode::kReadWrite;
  out.info_log = std::make_shared<Silence>();
  out.db_host_id = "";  // A store may be copied elsewhere, and need not name this host.
  out.allow_fallocate = false;
  out.max_open_files = 512;
  out.max_file_opening_threads = 1;
  out.max_total_wal_size = log_size(options.size_cap);
  out.max_manifest_file_size = log_size(options.size_cap) / 4;
  out.max_bgerror_resume_count = 0;
  out.stats_dump_period_sec = 0;
  out.stats_persist_period_sec = 0;
  return out;
}

std::vector<rocksdb::ColumnFamilyDescriptor> table_options(Bytes size_cap) {
  rocksdb::BlockBasedTableOptions blocks;
  // The block cache fills up even if the store is small, because the blocks of deleted files stay
  // in it until they are evicted. So it is sized by the cap.
  blocks.block_cache =
      rocksdb::NewLRUCache(std::min(size_cap.count / 16, kLargestBlockCache.count));
  blocks.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  blocks.checksum = rocksdb::kXXH3;

  rocksdb::ColumnFamilyOptions common;
  common.table_factory.reset(rocksdb::NewBlockBasedTableFactory(blocks));
  // Compression would gain nothing: values arrive compressed, and the rest is mostly digests.
  common.compression = rocksdb::kNoCompression;
  common.write_buffer_size = log_size(size_cap) / 2;
  common.max_bytes_for_level_base = 4 * log_size(size_cap);
  common.level_compaction_dynamic_level_bytes = true;
  common.memtable_whole_key_filtering = true;
  common.memtable_prefix_bloom_size_ratio = 0.02;

  std::vector<rocksdb::ColumnFamilyDescriptor> tables;
  tables.reserve(kTableNames.size());
  for (const char* name : kTableNames) {
    tables.emplace_back(name, common);
  }
  rocksdb::ColumnFamilyOptions& blobs = tables[static_cast<std::size_t>(Table::kBlobs)].options;
  blobs.enable_blob_files = true;
  blobs.blob_file_size = log_size(size_cap);
  return tables;
}

}  // namespace

struct Database::Impl {
  Options options;
  std::shared_ptr<Health> health = std::make_shared<Health>(options.directory);
  std::unique_ptr<rocksdb::DB> db = {};
  std::vector<rocksdb::ColumnFamilyHandle*> tables = {};
  std::atomic<bool> interrupted = false;

  rocksdb::ColumnFamilyHandle* operator[](Table table) const {
    return tables[static_cast<std::size_t>(table)];
  }

  /// Converts the status of a write. Any failure worsens the database's condition.
  Status written(const rocksdb::Status& status) const {
    return status.ok() ? Status() : health->worsen(status);
  }

  /// Converts the status of a read. Only a corrupt or missing file worsens the condition.
  Status was_read(const rocksdb::Status& status) const {
    if (status.ok()) {
      return {};
    }
    return status.IsCorruption() || status.IsPathNotFound() ? health->worsen(status)
                                                            : error_of(status, options.directory);
  }

  std::unique_ptr<rocksdb::Iterator> iterate(Table table) const {
    rocksdb::ReadOptions reading;
    reading.fill_cache = table == Table::kRecency;
    return std::unique_ptr<rocksdb::Iterator>(db->NewIterator(reading, (*this)[table]));
  }

  /// Compacts a table. It also moves the live blobs out of the oldest blob files, so that those can
  /// be deleted; `share` is the fraction of the files to empty.
  Status compact(Table table, double share = 0) const {
    rocksdb::CompactRangeOptions compacting;
    compacting.exclusive_manual_compaction = false;
    compacting.bottommost_level_compaction = rocksdb::BottommostLevelCompaction::kForceOptimized;
    if (share > 0) {
      compacting.blob_garbage_collection_policy = rocksdb::BlobGarbageCollectionPolicy::kForce;
      compacting.blob_garbage_collection_age_cutoff = share;
    }
    const rocksdb::Status status = inside_rocksdb(
        [&] { return db->CompactRange(compacting, (*this)[table], nullptr, nullptr); });
    if (interrupted) {
      return fail(Code::kCancelled, "the cache store is closing");
    }
    return written(status);
  }

  /// Lists the blob files, oldest first.
  std::vector<BlobFile> blob_files() const {
    rocksdb::ColumnFamilyMetaData metadata;
    db->GetColumnFamilyMetaData((*this)[Table::kBlobs], &metadata);
    std::vector<BlobFile> files;
    files.reserve(metadata.blob_files.size());
    for (const rocksdb::BlobMetaData& file : metadata.blob_files) {
      files.push_back({file.blob_file_number,
                       Bytes{file.total_blob_bytes - file.garbage_blob_bytes},
                       Bytes{file.garbage_blob_bytes}});
    }
    std::ranges::sort(files, {}, &BlobFile::number);
    return files;
  }
};

struct Database::Batch::Impl {
  const Database::Impl& database;
  rocksdb::WriteBatch batch{};

  /// Throws now if there is no memory for the batch to grow by `bytes`; see rocksdb_memory.h.
  /// RocksDB keeps a batch in one string, which at least doubles when it is full.
  void try_growing(std::size_t bytes) const {
    const std::string& held = batch.Data();
    if (const std::size_t needed = held.size() + bytes + kRecordOverhead;
        needed > held.capacity()) {
      try_allocating(std::max(needed, 2 * held.capacity()));
    }
  }
};

Database::Batch::Batch(const Database& database) : impl_(new Impl{*database.impl_}) {}
Database::Batch::~Batch() = default;

// The statuses below can be ignored: a batch fails only at a size limit, and none is set.
void Database::Batch::put(Table table, std::string_view key, std::string_view value) {
  impl_->try_growing(key.size() + value.size());
  inside_rocksdb([&] {
    return impl_->batch.Put(impl_->database[table], key, value);
  }).PermitUncheckedError();
}

void Database::Batch::erase(Table table, std::string_view key) {
  impl_->try_growing(key.size());
  inside_rocksdb([&] {
    return impl_->batch.Delete(impl_->database[table], key);
  }).PermitUncheckedError();
}

Database::Database(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Database::~Database() {
  for (rocksdb::ColumnFamilyHandle* table : impl_->tables) {
    impl_->db->DestroyColumnFamilyHandle(table).PermitUncheckedError();
  }
}

Result<std::unique_ptr<Database>> Database::open(const Options& options, Mode mode) {
  auto impl = std::make_unique<Impl>(options);
  rocksdb::DBOptions settings = database_options(options, mode);
  settings.listeners.push_back(impl->health);
  const auto tables = table_options(options.size_cap);
  rocksdb::DB* db = nullptr;
  const rocksdb::Status status =
      mode == Mode::kReadWrite
          ? rocksdb::DB::Open(settings, options.directory, tables, &impl->tables, &db)
          : rocksdb::DB::OpenForReadOnly(settings, options.directory, tables, &impl->tables, &db);
  if (!status.ok()) {
    return error_of(status, options.directory);
  }
  impl->db.reset(db);
  std::unique_ptr<Database> opened(new Database(std::move(impl)));
  if (mode == Mode::kReadOnly) {
    opened->impl_->health->worsen(rocksdb::Status::IOError("it could be opened only for reading"));
    return opened;
  }
  // RocksDB checks that its table files exist, but not its blob files. A missing one would make
  // every later compaction fail, so it is reported as damage now.
  for (const BlobFile& file : opened->impl_->blob_files()) {
    const Path path = options.directory / fmt::format("{:06}.blob", file.number);
    if (settings.env->FileExists(path).IsNotFound()) {
      return error_of(rocksdb::Status::Corruption("missing", path.native()), options.directory);
    }
  }
  return opened;
}

Result<bool> Database::read(Table table, std::string_view key, const Reader& reader,
                            bool checksummed) {
  rocksdb::ReadOptions reading;
  reading.verify_checksums = reading.fill_cache = checksummed;
  rocksdb::PinnableSlice value;
  const rocksdb::Status status =
      inside_rocksdb([&] { return impl_->db->Get(reading, (*impl_)[table], key, &value); });
  if (status.IsNotFound()) {
    return false;
  }
  if (!status.ok() && table == Table::kBlobs) {
    return error_of(status, impl_->options.directory);
  }
  STOKER_TRY(impl_->was_read(status));
  reader(value.ToStringView());
  return true;
}

Status Database::scan(Table table, std::string_view from, const Visitor& visitor) {
  const auto at = impl_->iterate(table);
  for (at->Seek(from); at->Valid() && visitor(at->key().ToStringView(), at->value().ToStringView());
       at->Next()) {
  }
  return impl_->was_read(at->status());
}

Status Database::scan_backwards(Table table, const Visitor& visitor) {
  const auto at = impl_->iterate(table);
  for (at->SeekToLast();
       at->Valid() && visitor(at->key().ToStringView(), at->value().ToStringView()); at->Prev()) {
  }
  return impl_->was_read(at->status());
}

Status Database::write(Batch& batch) {
  if (condition() != Condition::kHealthy) {
    return failure();
  }
  try_allocating(batch.impl_->batch.GetDataSize());
  return impl_->written(inside_rocksdb([&] { return impl_->db->Write({}, &batch.impl_->batch); }));
}

Status Database::sync() {
  STOKER_TRY(failure());
  return impl_->written(inside_rocksdb([&] { return impl_->db->SyncWAL(); }));
}

Status Database::check() { return impl_->was_read(impl_->db->VerifyChecksum()); }

Status Database::reclaim() {
  STOKER_TRY(failure());
  // RocksDB deletes a write-ahead log only once every table has been flushed.
  STOKER_TRY(impl_->written(inside_rocksdb([&] { return impl_->db->Flush({}, impl_->tables); })));
  // Compact the blobs first. That deletes the blob files with nothing live in them, which makes
  // room for the rest of the work.
  STOKER_TRY(impl_->compact(Table::kBlobs));
  for (const Table table :
       {Table::kTotals, Table::kEntries, Table::kRecency, Table::kFields, Table::kReferences}) {
    STOKER_TRY(impl_->compact(table));
  }

  // What garbage remains shares files with live blobs. Rewrite those files a few at a time, since
  // each step needs free space for the blobs that it moves.
  auto files = impl_->blob_files();
  const std::size_t count = files_to_relocate(files);
  const std::uint64_t last = count > 0 ? files[count - 1].number : 0;
  for (std::size_t steps = 0; steps < count && !files.empty() && files.front().number <= last;
       ++steps) {
    std::error_code ignored;
    const Bytes free{std::filesystem::space(impl_->options.directory, ignored).available};
    const std::size_t step = relocation_step(files, last, Bytes{impl_->options.size_cap.count / 8},
                                             Bytes{free.count / 2});
    if (step == 0) {
      break;
    }
    // RocksDB rounds the share down to whole files, so half a file is added to be safe from
    // rounding.
    const double share = (static_cast<double>(step) + 0.5) / static_cast<double>(files.size());
    STOKER_TRY(impl_->compact(Table::kBlobs, std::min(share, 1.0)));
    files = impl_->blob_files();
  }
  return {};
}

bool Database::has_many_small_files() const {
  return has_too_many_small_files(impl_->blob_files());
}

void Database::interrupt() {
  if (!impl_->interrupted.exchange(true)) {
    impl_->db->DisableManualCompaction();
  }
}

Condition Database::condition() const { return impl_->health->condition(); }

Status Database::failure() const { return impl_->health->failure(); }

void Database::report_damage(std::string_view what) {
  impl_->health->worsen(rocksdb::Status::Corruption(what));
}

}  // namespace stoker::cache
