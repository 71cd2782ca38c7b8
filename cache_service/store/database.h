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

/// docs/formats.md describes what each holds.
enum class Table : std::uint8_t { kTotals, kEntries, kRecency, kFields, kReferences, kBlobs };

/// RocksDB, as the store uses it. Thread-safe. A write survives the process at once, and a power
/// cut after `sync`.
class Database {
 public:
  struct Options {
    Path directory;
    /// Buffers and logs are sized in proportion to it.
    Bytes size_cap;
    /// RocksDB's file system and threads; its default if null.
    rocksdb::Env* environment = nullptr;
  };

  enum class Mode : std::uint8_t {
    kReadWrite,
    kReadOnly,  ///< Writes nothing, and overlooks damage for as long as it can.
  };

  /// Only ever gets worse.
  enum class Condition : std::uint8_t {
    kHealthy,
    kUnwritable,  ///< Reads work. Writes will once it is opened anew and the cause has gone.
    kDamaged,     ///< Some of RocksDB's own files are corrupt or missing.
  };

  /// Changes that take effect together or not at all.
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

  using Reader = std::function<void(std::string_view value)>;
  /// Returns whether to go on.
  using Visitor = std::function<bool(std::string_view key, std::string_view value)>;

  /// `Corrupt` if the files are damaged.
  static Result<std::unique_ptr<Database>> open(const Options& options, Mode mode);
  ~Database();

  /// Whether the key exists. A blob that is `Corrupt` leaves the condition as it is, since
  /// removing it is repair enough. A caller that checks the value may do without RocksDB's
  /// checksum, which Debian's build computes without the processor's help.
  Result<bool> read(Table table, std::string_view key, const Reader& reader,
                    bool checksummed = true);
  /// Visits in order, from the first key that is not less than `from`.
  Status scan(Table table, std::string_view from, const Visitor& visitor);
  Status scan_backwards(Table table, const Visitor& visitor);
  Status write(Batch& batch);
  Status sync();

  /// Reads all but the blobs against their checksums.
  Status check();
  /// Gives the space of erased records back to the file system. Slow; one caller at a time.
  Status reclaim();
  /// Whether blobs lie in so many small files that `reclaim` should merge them.
  bool has_many_small_files() const;
  /// Makes `reclaim` return early, now and from now on.
  void interrupt();

  Condition condition() const;
  /// What made the condition other than sound.
  Status failure() const;
  void report_damage(std::string_view what);

 private:
  struct Impl;
  explicit Database(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

}  // namespace stoker::cache
