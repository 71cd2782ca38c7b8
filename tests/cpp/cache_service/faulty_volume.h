#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <memory>

namespace rocksdb {
class Env;
}

namespace stoker::cache {

/// The real file system as RocksDB sees it, with faults that a test turns on.
class FaultyVolume {
 public:
  static constexpr std::int64_t kPlenty = std::numeric_limits<std::int64_t>::max();

  struct Faults {
    /// The bytes that can still be written. The write that exceeds them is cut short, and it and
    /// all later ones fail for lack of space.
    std::atomic<std::int64_t> room = kPlenty;
    /// Deleting fails as busy, and a file is missing the first time it is opened after a rename.
    std::atomic<bool> like_nfs = false;
    std::atomic<int> refused_deletions = 0;
    std::atomic<int> hidden_renames = 0;
  };

  FaultyVolume();
  ~FaultyVolume();

  Faults& faults() { return faults_; }
  rocksdb::Env* environment() const { return environment_.get(); }

 private:
  Faults faults_;
  std::unique_ptr<rocksdb::Env> environment_;
};

}  // namespace stoker::cache
