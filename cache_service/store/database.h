#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "common/files/file_system.h"

namespace rocksdb {
class Env;
}

namespace stoker::cache {

/// The store's column families. docs/formats.md describes the records in each.
enum class Table : std::uint8_t { kTotals, kEntries, kRecency, kFields, kReferences, kBlobs };

/// The store's RocksDB database, behind an interface that hides RocksDB's types. A "key" here is
/// that of a record in a table, and need not be a cache key.
///
/// Thread-safe. A write survives a crash of the process as soon as it returns, and a power cut only
/// after `sync`. Errors are `Corrupt` if RocksDB's files are damaged or missing, and otherwise
/// `StorageError`.
class Database {
 public:
  struct Options {
    Path directory;
    /// The most disk space that the store should take. This class does not enforce it, and only
    /// sizes RocksDB's buffers, logs and block cache in proportion.
    Bytes size_cap;
    /// RocksDB's file system and threads, or null for its default ones. Not owned.
    rocksdb::Env* environment = nullptr;
  };

  enum class Mode : std::uint8_t {
    kReadWrite,
    /// Writes nothing, and tolerates as much damage as RocksDB can.
    kReadOnly,
  };

  /// The state of an open database. It only ever gets worse; to recover, open the database again.
  enum class Condition : std::uint8_t {
    kHealthy,
    /// A write has failed, as on a full disk. Reads still work.
    kUnwritable,
    /// Some of the files are corrupt, so the store has to be rebuilt.
    kDamaged,
  };

  /// Changes that `write` applies together or not at all. It copies what it is given, and must not
  /// outlive its database. Not thread-safe.
  class Batch {
   public:
    explicit Batch(const Database& database);
    ~Batch();
    void put(Table table, std::string_view key, std::string_view value);
    void erase(Table table, std::string_view key);

   private:
    friend class Database;
    struct Impl;
    std::unique_ptr<Impl> impl_;
  };

  /// Receives a value, which is valid only during the call.
  using Reader = std::function<void(std::string_view value)>;
  /// Receives each record of a scan, and returns whether the scan should go on.
  using Visitor = std::function<bool(std::string_view key, std::string_view value)>;

  /// Opens the database, creating it if need be unless the mode is read-only.
  static Result<std::unique_ptr<Database>> open(const Options& options, Mode mode);
  ~Database();

  /// Passes the key's value to `reader`, and returns whether there was one. A corrupt record makes
  /// the whole database `kDamaged`, except in `Table::kBlobs`, where removing that blob is repair
  /// enough.
  ///
  /// A caller that checks the value itself may turn `checksummed` off. That skips RocksDB's own
  /// checksum, which is slow in Debian's build because it does not use the CPU's CRC instructions.
  Result<bool> read(Table table, std::string_view key, const Reader& reader,
                    bool checksummed = true);
  /// Visits records in key order, starting at the first whose key is not less than `from`.
  Status scan(Table table, std::string_view from, const Visitor& visitor);
  /// Visits records in reverse order, starting at the last.
  Status scan_backwards(Table table, const Visitor& visitor);
  /// Fails at once, with `failure()`, unless the database is healthy.
  Status write(Batch& batch);
  /// Makes all earlier writes survive a power cut.
  Status sync();

  /// Verifies the checksums of everything but the blobs, which `Store` checks by their digests.
  Status check();
  /// Compacts the database, which gives the space of erased records back to the file system. It is
  /// slow, and only one thread may call it at a time.
  Status reclaim();
  /// Whether the blobs are spread over so many small files that `reclaim` should merge them.
  bool has_many_small_files() const;
  /// Makes the current `reclaim`, and every later one, return early. Call it before closing.
  void interrupt();

  Condition condition() const;
  /// The error that brought about the present condition. OK while the database is healthy.
  Status failure() const;
  /// Marks the database as `kDamaged`, for damage that RocksDB cannot see. `what` describes it.
  void report_damage(std::string_view what);

 private:
  struct Impl;
  explicit Database(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

}  // namespace stoker::cache
