#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "common/fd.h"
#include "common/files/file_system.h"

namespace stoker {
namespace {

class LocalFile final : public File {
 public:
  LocalFile(Fd fd, Path path, bool direct)
      : fd_(std::move(fd)), path_(std::move(path)), direct_(direct) {}

  Result<std::size_t> read_at(std::uint64_t offset, std::span<std::byte> into) override {
    std::size_t done = 0;
    while (done < into.size()) {
      const ssize_t count = TEMP_FAILURE_RETRY(::pread(
          fd_.get(), into.data() + done, into.size() - done, static_cast<off_t>(offset + done)));
      if (count < 0) {
        return fail_errno("cannot read {}", path_);
      }
      done += static_cast<std::size_t>(count);
      // A direct read stops at an unaligned end of file, where another read would be refused.
      if (count == 0 || (direct_ && done % kDirectAlignment != 0)) {
        break;
      }
    }
    return done;
  }

  Status write_at(std::uint64_t offset, ByteView bytes) override {
    for (std::size_t done = 0; done < bytes.size();) {
      const ssize_t count = TEMP_FAILURE_RETRY(::pwrite(
          fd_.get(), bytes.data() + done, bytes.size() - done, static_cast<off_t>(offset + done)));
      if (count < 0) {
        return fail_errno("cannot write {}", path_);
      }
      done += static_cast<std::size_t>(count);
    }
    return {};
  }

  Status reserve(Bytes size) override {
    if (size.count > 0 &&
        TEMP_FAILURE_RETRY(
            ::fallocate(fd_.get(), FALLOC_FL_KEEP_SIZE, 0, static_cast<off_t>(size.count))) != 0 &&
        errno != EOPNOTSUPP) {
      return fail_errno("cannot reserve {} for {}", size, path_);
    }
    return {};
  }

  Status truncate(Bytes size) override {
    if (::ftruncate(fd_.get(), static_cast<off_t>(size.count)) != 0) {
      return fail_errno("cannot resize {}", path_);
    }
    return {};
  }

  Status sync() override {
    if (::fsync(fd_.get()) != 0) {
      return fail_errno("cannot sync {}", path_);
    }
    return {};
  }

  Result<Bytes> size() override {
    struct stat status{};
    if (::fstat(fd_.get(), &status) != 0) {
      return fail_errno("cannot inspect {}", path_);
    }
    // A pipe reports a size of 0, so without this check it would pass for an empty file.
    if (S_ISFIFO(status.st_mode)) {
      return fail(Code::kInvalidArgument, "{} is a pipe; save its contents to a file", path_);
    }
    return Bytes{static_cast<std::uint64_t>(status.st_size)};
  }

  bool direct() const override { return direct_; }

 private:
  Fd fd_;
  Path path_;
  bool direct_;
};

Status checked(const std::error_code& problem, std::string_view verb, const Path& path) {
  if (problem) {
    return system_error(problem.value(), fmt::format("cannot {} {}", verb, path));
  }
  return {};
}

class LocalFileSystem final : public FileSystem {
 public:
  Result<std::unique_ptr<File>> open(const Path& path, OpenMode mode, Caching caching) override {
    const int access = mode == OpenMode::kRead     ? O_RDONLY
                       : mode == OpenMode::kCreate ? O_RDWR | O_CREAT | O_TRUNC
                                                   : O_RDWR | O_CREAT | O_EXCL;
    Fd fd(TEMP_FAILURE_RETRY(::open(path.c_str(), access | O_CLOEXEC, 0666)));
    if (!fd) {
      return fail_errno("cannot {} {}", mode == OpenMode::kRead ? "open" : "create", path);
    }
    const bool direct = caching == Caching::kDirect && ::fcntl(fd.get(), F_SETFL, O_DIRECT) == 0;
    return std::make_unique<LocalFile>(std::move(fd), path, direct);
  }

  Result<FileInfo> info(const Path& path) override {
    struct stat status{};
    const bool exists = ::lstat(path.c_str(), &status) == 0;
    const bool is_link = exists && S_ISLNK(status.st_mode);
    if (!exists || (is_link && ::stat(path.c_str(), &status) != 0)) {
      return fail_errno("cannot inspect {}", path);
    }
    const std::chrono::nanoseconds modified = std::chrono::seconds(status.st_mtim.tv_sec) +
                                              std::chrono::nanoseconds(status.st_mtim.tv_nsec);
    return FileInfo{S_ISDIR(status.st_mode), Bytes{static_cast<std::uint64_t>(status.st_size)},
                    is_link, static_cast<std::uint64_t>(modified.count())};
  }

  Result<std::vector<std::string>> list(const Path& directory) override {
    std::vector<std::string> names;
    std::error_code problem;
    for (std::filesystem::directory_iterator entry(directory, problem), end;
         !problem && entry != end; entry.increment(problem)) {
      names.push_back(entry->path().filename());
    }
    STOKER_TRY(checked(problem, "list", directory));
    std::ranges::sort(names);
    return names;
  }

  Status make_directories(const Path& path) override {
    std::error_code problem;
    std::filesystem::create_directories(path, problem);
    return checked(problem, "create", path);
  }

  Status rename(const Path& from, const Path& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) {
      return fail_errno("cannot rename {} to {}", from, to);
    }
    return {};
  }

  Status link(const Path& from, const Path& to) override {
    if (::link(from.c_str(), to.c_str()) != 0) {
      return fail_errno("cannot link {} to {}", from, to);
    }
    return {};
  }

  Status remove(const Path& path) override {
    std::error_code problem;
    std::filesystem::remove_all(path, problem);
    return checked(problem, "remove", path);
  }

  Status remove_if_empty(const Path& directory) override {
    if (::rmdir(directory.c_str()) != 0 && errno != ENOENT && errno != ENOTEMPTY &&
        errno != EEXIST) {
      return fail_errno("cannot remove {}", directory);
    }
    return {};
  }

  Status sync_directory(const Path& directory) override {
    const Fd fd(::open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    // EINVAL is how a file system says that it has no such operation.
    if (!fd || (::fsync(fd.get()) != 0 && errno != EINVAL)) {
      return fail_errno("cannot sync {}", directory);
    }
    return {};
  }
};

}  // namespace

FileSystem& local_file_system() {
  // Never destroyed: background threads may still be using it while the process exits.
  static auto* const files = new LocalFileSystem;
  return *files;
}

}  // namespace stoker
