// A stoker-cache that asks a test's simulated disk before each change to its store, so that the
// test can fail that change or cut the power before it.

#include <rocksdb/file_system.h>
#include <rocksdb/system_clock.h>

#include "cache_service/service.h"
#include "services/host/daemon.h"
#include "tests/cpp/support/disk/turn.h"

namespace stoker::cache {
namespace {

using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;
using testing::kSyncDirectory;
using testing::kSyncFile;

template <class Act>
IOStatus change(std::string_view operation, const std::string& path, const Act& act) {
  const testing::Turn turn(operation, path);
  if (turn.refused()) {
    return IOStatus::IOError(path, "Input/output error");
  }
  const bool is_sync = operation == kSyncFile || operation == kSyncDirectory;
  return is_sync && turn.simulated() ? IOStatus::OK() : act();
}

class TurnTakingFile final : public rocksdb::FSWritableFileOwnerWrapper {
 public:
  TurnTakingFile(std::unique_ptr<rocksdb::FSWritableFile> file, std::string path)
      : FSWritableFileOwnerWrapper(std::move(file)), path_(std::move(path)) {}

  IOStatus Append(const rocksdb::Slice& data, const IOOptions& options,
                  IODebugContext* debug) override {
    return change("write", path_, [&] { return target()->Append(data, options, debug); });
  }
  IOStatus Append(const rocksdb::Slice& data, const IOOptions& options,
                  const rocksdb::DataVerificationInfo& /*checksum*/,
                  IODebugContext* debug) override {
    return Append(data, options, debug);
  }
  IOStatus Sync(const IOOptions& options, IODebugContext* debug) override {
    return change(kSyncFile, path_, [&] { return target()->Sync(options, debug); });
  }
  IOStatus Fsync(const IOOptions& options, IODebugContext* debug) override {
    return Sync(options, debug);
  }

 private:
  std::string path_;
};

class TurnTakingDirectory final : public rocksdb::FSDirectoryWrapper {
 public:
  TurnTakingDirectory(std::unique_ptr<rocksdb::FSDirectory> directory, std::string path)
      : FSDirectoryWrapper(std::move(directory)), path_(std::move(path)) {}

  IOStatus Fsync(const IOOptions& options, IODebugContext* debug) override {
    return change(kSyncDirectory, path_, [&] { return FSDirectoryWrapper::Fsync(options, debug); });
  }
  IOStatus FsyncWithDirOptions(const IOOptions& options, IODebugContext* debug,
                               const rocksdb::DirFsyncOptions& /*reason*/) override {
    return Fsync(options, debug);
  }

 private:
  std::string path_;
};

class TurnTakingFiles final : public rocksdb::FileSystemWrapper {
 public:
  TurnTakingFiles() : FileSystemWrapper(Default()) {}

  const char* Name() const override { return "TurnTakingFiles"; }

  IOStatus NewWritableFile(const std::string& name, const rocksdb::FileOptions& options,
                           std::unique_ptr<rocksdb::FSWritableFile>* file,
                           IODebugContext* debug) override {
    IOStatus status = change("create", name,
                             [&] { return target()->NewWritableFile(name, options, file, debug); });
    if (status.ok()) {
      *file = std::make_unique<TurnTakingFile>(std::move(*file), name);
    }
    return status;
  }
  IOStatus NewDirectory(const std::string& name, const IOOptions& options,
                        std::unique_ptr<rocksdb::FSDirectory>* directory,
                        IODebugContext* debug) override {
    IOStatus status = target()->NewDirectory(name, options, directory, debug);
    if (status.ok()) {
      *directory = std::make_unique<TurnTakingDirectory>(std::move(*directory), name);
    }
    return status;
  }
  IOStatus RenameFile(const std::string& from, const std::string& to, const IOOptions& options,
                      IODebugContext* debug) override {
    return change("rename", to, [&] { return target()->RenameFile(from, to, options, debug); });
  }
  IOStatus DeleteFile(const std::string& name, const IOOptions& options,
                      IODebugContext* debug) override {
    return change("remove", name, [&] { return target()->DeleteFile(name, options, debug); });
  }
};

/// RocksDB pauses for a second after each failed flush, which a sweep has no time for.
class HastyClock final : public rocksdb::SystemClockWrapper {
 public:
  HastyClock() : SystemClockWrapper(Default()) {}

  const char* Name() const override { return "HastyClock"; }
  void SleepForMicroseconds(int micros) override { target_->SleepForMicroseconds(micros / 100); }
};

class HastyEnvironment final : public rocksdb::EnvWrapper {
 public:
  HastyEnvironment() : EnvWrapper(rocksdb::NewCompositeEnv(std::make_shared<TurnTakingFiles>())) {
    file_system_ = target()->GetFileSystem();
    system_clock_ = std::make_shared<HastyClock>();
  }
};

}  // namespace
}  // namespace stoker::cache

int main(int argc, char** argv) {
  using namespace stoker;
  cache::HastyEnvironment environment;
  return host::run_daemon(Daemon::kCache, cache::make_service(&environment), argc, argv,
                          testing::turn_taking_file_system());
}
