#include "tests/cpp/support/disk/turn.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "common/digest.h"
#include "common/process/subprocess.h"

namespace stoker::testing {
namespace {

template <class Act>
auto change(std::string_view operation, const Path& path, const Act& act) -> decltype(act()) {
  const Turn turn(operation, path);
  if (turn.refused()) {
    return system_error(EIO, fmt::format("cannot {} {}", operation, path));
  }
  return act();
}

template <class Act>
Status sync_unless_simulated(std::string_view operation, const Path& path, const Act& act) {
  const Turn turn(operation, path);
  if (turn.refused()) {
    return system_error(EIO, fmt::format("cannot sync {}", path));
  }
  return turn.simulated() ? Status() : act();
}

class TurnTakingFile final : public File {
 public:
  TurnTakingFile(std::unique_ptr<File> real, Path path)
      : real_(std::move(real)), path_(std::move(path)) {}

  Result<size_t> read_at(uint64_t offset, std::span<std::byte> into) override {
    return real_->read_at(offset, into);
  }
  Status write_at(uint64_t offset, ByteView bytes) override {
    return change("write", path_, [&] { return real_->write_at(offset, bytes); });
  }
  Status reserve(Bytes size) override {
    return change("reserve", path_, [&] { return real_->reserve(size); });
  }
  Status truncate(Bytes size) override {
    return change("truncate", path_, [&] { return real_->truncate(size); });
  }
  Status sync() override {
    return sync_unless_simulated(kSyncFile, path_, [&] { return real_->sync(); });
  }
  Result<Bytes> size() override { return real_->size(); }
  bool direct() const override { return real_->direct(); }

 private:
  std::unique_ptr<File> real_;
  Path path_;
};

class TurnTakingFileSystem final : public FileSystem {
 public:
  Result<std::unique_ptr<File>> open(const Path& path, OpenMode mode, Caching caching) override {
    const auto open_real = [&] { return real_.open(path, mode, caching); };
    if (mode == OpenMode::kRead) {
      return open_real();
    }
    STOKER_ASSIGN(auto file, change("create", path, open_real));
    return std::make_unique<TurnTakingFile>(std::move(file), path);
  }
  Result<FileInfo> info(const Path& path) override { return real_.info(path); }
  Result<std::vector<std::string>> list(const Path& path) override { return real_.list(path); }
  Status make_directories(const Path& path) override {
    return change("create", path, [&] { return real_.make_directories(path); });
  }
  Status rename(const Path& from, const Path& to) override {
    return change("rename", to, [&] { return real_.rename(from, to); });
  }
  Status link(const Path& from, const Path& to) override {
    return change("link", to, [&] { return real_.link(from, to); });
  }
  Status remove(const Path& path) override {
    return change("remove", path, [&] { return real_.remove(path); });
  }
  Status remove_if_empty(const Path& path) override {
    return change("remove", path, [&] { return real_.remove_if_empty(path); });
  }
  Status sync_directory(const Path& path) override {
    return sync_unless_simulated(kSyncDirectory, path, [&] { return real_.sync_directory(path); });
  }

 private:
  FileSystem& real_ = local_file_system();
};

}  // namespace

sockaddr_un disk_address(const Path& root) {
  sockaddr_un address{.sun_family = AF_UNIX};
  // An abstract name, since the root's path may be too long for a socket's.
  std::ranges::copy(Digest::of(root.native()).hex(), &address.sun_path[1]);
  return address;
}

Path real_name(const Path& path) {
  const std::string_view descriptors = "/proc/self/fd/";
  if (!path.native().starts_with(descriptors)) {
    return path;
  }
  const size_t end = path.native().find('/', descriptors.size());
  const Path directory = std::filesystem::read_symlink(path.native().substr(0, end));
  const Path name = (directory / path.native().substr(end + 1)).lexically_normal();
  return name.has_filename() ? name : name.parent_path();
}

Turn::Turn(std::string_view operation, const Path& path) {
  static const Path home = environment_variable("STOKER_HOME").value();
  const Result<std::string> root = read_file(local_file_system(), home / kDiskFile, kibibytes(4));
  if (!root || !real_name(path).native().starts_with(*root)) {
    return;
  }
  Fd connection(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  const sockaddr_un address = disk_address(*root);
  const std::string request = fmt::format("{} {}", operation, real_name(path));
  if (::connect(connection.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) ==
          0 &&
      ::send(connection.get(), request.data(), request.size(), MSG_NOSIGNAL) > 0 &&
      TEMP_FAILURE_RETRY(::recv(connection.get(), &refused_, sizeof refused_, 0)) > 0) {
    connection_ = std::move(connection);
  }
}

FileSystem& turn_taking_file_system() {
  static auto* const files = new TurnTakingFileSystem;
  return *files;
}

}  // namespace stoker::testing
