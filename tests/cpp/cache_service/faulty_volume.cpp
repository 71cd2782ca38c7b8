#include "tests/cpp/cache_service/faulty_volume.h"

#include <rocksdb/file_system.h>

#include <algorithm>
#include <mutex>
#include <set>

namespace stoker::cache {
namespace {

using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;
using Faults = FaultyVolume::Faults;

class LimitedFile final : public rocksdb::FSWritableFileOwnerWrapper {
 public:
  LimitedFile(std::unique_ptr<rocksdb::FSWritableFile> file, Faults& faults)
      : FSWritableFileOwnerWrapper(std::move(file)), faults_(faults) {}

  IOStatus Append(const rocksdb::Slice& data, const IOOptions& options,
                  IODebugContext* debug) override {
    const auto size = static_cast<std::int64_t>(data.size());
    const std::int64_t fits = std::clamp<std::int64_t>(faults_.room.fetch_sub(size), 0, size);
    const IOStatus status =
        target()->Append({data.data(), static_cast<std::size_t>(fits)}, options, debug);
    return fits == size ? status : IOStatus::NoSpace("No space left on device");
  }
  IOStatus Append(const rocksdb::Slice& data, const IOOptions& options,
                  const rocksdb::DataVerificationInfo& /*checksum*/,
                  IODebugContext* debug) override {
    return Append(data, options, debug);
  }

 private:
  Faults& faults_;
};

class FaultyFiles final : public rocksdb::FileSystemWrapper {
 public:
  explicit FaultyFiles(Faults& faults) : FileSystemWrapper(Default()), faults_(faults) {}

  const char* Name() const override { return "FaultyFiles"; }

  IOStatus NewWritableFile(const std::string& name, const rocksdb::FileOptions& options,
                           std::unique_ptr<rocksdb::FSWritableFile>* file,
                           IODebugContext* debug) override {
    IOStatus status = target()->NewWritableFile(name, options, file, debug);
    if (status.ok()) {
      *file = std::make_unique<LimitedFile>(std::move(*file), faults_);
    }
    return status;
  }

  IOStatus DeleteFile(const std::string& name, const IOOptions& options,
                      IODebugContext* debug) override {
    if (faults_.like_nfs) {
      ++faults_.refused_deletions;
      return IOStatus::IOError(name, "Device or resource busy");
    }
    return target()->DeleteFile(name, options, debug);
  }

  IOStatus RenameFile(const std::string& from, const std::string& to, const IOOptions& options,
                      IODebugContext* debug) override {
    const std::scoped_lock lock(mutex_);
    if (faults_.like_nfs) {
      just_renamed_.insert(to);
    }
    return target()->RenameFile(from, to, options, debug);
  }

  IOStatus NewSequentialFile(const std::string& name, const rocksdb::FileOptions& options,
                             std::unique_ptr<rocksdb::FSSequentialFile>* file,
                             IODebugContext* debug) override {
    const std::scoped_lock lock(mutex_);
    if (just_renamed_.erase(name) > 0) {
      ++faults_.hidden_renames;
      return IOStatus::PathNotFound(name);
    }
    return target()->NewSequentialFile(name, options, file, debug);
  }

 private:
  Faults& faults_;
  std::mutex mutex_;
  std::set<std::string> just_renamed_;
};

}  // namespace

FaultyVolume::FaultyVolume()
    : environment_(rocksdb::NewCompositeEnv(std::make_shared<FaultyFiles>(faults_))) {}

FaultyVolume::~FaultyVolume() = default;

}  // namespace stoker::cache
