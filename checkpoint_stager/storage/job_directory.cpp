#include "checkpoint_stager/storage/job_directory.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>

#include "services/contracts/checkpoint/read_retry.h"

namespace stoker::checkpoint {
namespace {

constexpr const char* kAccessList = "system.posix_acl_access";

Path root_of(const DirectoryView& view) {
  return view.descriptor ? Path(fmt::format("/proc/self/fd/{}/.", view.descriptor->get()))
                         : view.path;
}

/// Puts the file in `group`, and returns the bits of `mode` that it may then have. If the group
/// cannot be set, the group's bits are cleared, since they would give access to the wrong people.
mode_t join_group(const Path& path, gid_t group, mode_t mode) {
  struct stat status{};
  const bool is_in_group = (::stat(path.c_str(), &status) == 0 && status.st_gid == group) ||
                           ::chown(path.c_str(), static_cast<uid_t>(-1), group) == 0;
  return is_in_group ? mode : mode & ~static_cast<mode_t>(S_IRWXG);
}

/// Returns a file's access list, which is empty if it has none.
std::string access_list_of(const Path& path) {
  std::string list(kibibytes(64).count, '\0');
  list.resize(
      std::max<ssize_t>(::getxattr(path.c_str(), kAccessList, list.data(), list.size()), 0));
  return list;
}

/// Some file systems have no modes, so a failure is no error.
void change_mode(const Path& path, mode_t mode, std::filesystem::perm_options how) {
  std::error_code ignored;
  std::filesystem::permissions(path, static_cast<std::filesystem::perms>(mode), how, ignored);
}

}  // namespace

template <class T>
Result<T> JobDirectory::with_job_paths(Result<T> result) const {
  if (result || root_ == path_) {
    return result;
  }
  Error error = result.error();
  for (size_t at = 0; (at = error.message.find(root_.native(), at)) != std::string::npos;
       at += path_.native().size()) {
    error.message.replace(at, root_.native().size(), path_.native());
  }
  return error;
}

/// An open file whose errors name the job's path.
class JobDirectory::FileWithJobPaths final : public File {
 public:
  FileWithJobPaths(const JobDirectory& directory, std::unique_ptr<File> file)
      : directory_(directory), file_(std::move(file)) {}

  Result<size_t> read_at(uint64_t offset, std::span<std::byte> into) override {
    return directory_.with_job_paths(file_->read_at(offset, into));
  }
  Status write_at(uint64_t offset, ByteView bytes) override {
    return directory_.with_job_paths(file_->write_at(offset, bytes));
  }
  Status reserve(Bytes size) override {
    const Status reserved = directory_.with_job_paths(file_->reserve(size));
    if (reserved) {
      return {};
    }
    // A reservation that fails may still hold all the space that it got, so give that back.
    (void)file_->truncate({});
    std::error_code unknown;
    const Bytes available{std::filesystem::space(directory_.root_, unknown).available};
    return unknown ? reserved
                   : fail(reserved.error().code, "{} ({} available)", reserved.error().message,
                          available);
  }
  Status truncate(Bytes size) override { return directory_.with_job_paths(file_->truncate(size)); }
  Status sync() override { return directory_.with_job_paths(file_->sync()); }
  Result<Bytes> size() override { return directory_.with_job_paths(file_->size()); }
  [[nodiscard]] bool direct() const override { return file_->direct(); }

 private:
  const JobDirectory& directory_;
  std::unique_ptr<File> file_;
};

JobDirectory::JobDirectory(FileSystem& files, DirectoryView view)
    : files_(files), path_(view.path), root_(root_of(view)), view_(std::move(view)) {}

DirectoryView JobDirectory::view() const {
  const std::scoped_lock lock(mutex_);
  return view_;
}

void JobDirectory::set_modes(const FileModes& modes) {
  const std::scoped_lock lock(mutex_);
  view_.modes = modes;
}

Path JobDirectory::local_path(const Path& path) const {
  return path == path_ ? root_ : root_ / path.lexically_relative(path_);
}

void JobDirectory::give_job_modes(const Path& path, mode_t widest) const {
  const FileModes modes = view().modes;
  mode_t mode = widest & ~modes.umask.value_or(0);
  if (modes.group) {
    mode = join_group(local_path(path), *modes.group, mode);
  }
  // Under a default access list, the kernel has ignored this process's umask, and the file has the
  // right mode already.
  if (modes.umask && (mode & (S_IRWXG | S_IRWXO)) != 0) {
    change_mode(local_path(path), mode, std::filesystem::perm_options::add);
  }
}

Result<std::unique_ptr<File>> JobDirectory::open_privately(const Path& path, OpenMode mode,
                                                           Caching caching) {
  STOKER_ASSIGN(auto file, with_job_paths(files_.open(local_path(path), mode, caching)));
  return std::make_unique<FileWithJobPaths>(*this, std::move(file));
}

Result<std::unique_ptr<File>> JobDirectory::open(const Path& path, OpenMode mode, Caching caching) {
  Result<std::unique_ptr<File>> file = open_privately(path, mode, caching);
  if (file && mode != OpenMode::kRead) {
    give_job_modes(path, DEFFILEMODE);
  }
  return file;
}

Result<std::unique_ptr<File>> JobDirectory::create_replacement(const Path& path,
                                                               const Path& original,
                                                               Caching caching) {
  STOKER_ASSIGN(auto file, open_privately(path, OpenMode::kCreate, caching));
  if (const Status copied = copy_permissions(original, path); !copied) {
    if (copied.error().code != Code::kNotFound) {
      return copied.error();
    }
    give_job_modes(path, DEFFILEMODE);
  }
  return file;
}

Status JobDirectory::copy_permissions(const Path& original, const Path& path) const {
  struct stat status{};
  STOKER_TRY(with_retries([&]() -> Status {
    return ::stat(local_path(original).c_str(), &status) == 0
               ? Status()
               : fail_errno("cannot inspect {}", original);
  }));
  const mode_t bits = S_ISDIR(status.st_mode) ? ACCESSPERMS | S_ISGID : ACCESSPERMS;
  const mode_t mode = join_group(local_path(path), status.st_gid, status.st_mode & bits);
  // With an access list, the group's bits of the mode stand for the list, not for the group.
  const std::string list = access_list_of(local_path(original));
  list.empty() ? ::removexattr(local_path(path).c_str(), kAccessList)
               : ::setxattr(local_path(path).c_str(), kAccessList, list.data(), list.size(), 0);
  change_mode(local_path(path), mode, std::filesystem::perm_options::replace);
  return {};
}

Result<JobDirectory::Access> JobDirectory::access_of(const Path& path) const {
  struct stat status{};
  if (::lstat(local_path(path).c_str(), &status) != 0) {
    return fail_errno("cannot inspect {}", path);
  }
  return Access{status.st_uid, status.st_gid, status.st_mode, access_list_of(local_path(path))};
}

// A folder that cannot be opened cannot be synced by itself, so its whole file system is.
Status JobDirectory::sync_name(const Path& path) {
  Status synced = sync_directory(path.parent_path());
  if (synced || synced.error().code != Code::kPermissionDenied) {
    return synced;
  }
  const Fd file(::open(local_path(path).c_str(), O_WRONLY | O_CLOEXEC));
  return file && ::syncfs(file.get()) == 0 ? Status() : fail_errno("cannot sync {}", path);
}

Result<FileInfo> JobDirectory::info(const Path& path) {
  return with_job_paths(files_.info(local_path(path)));
}

Result<std::vector<std::string>> JobDirectory::list(const Path& directory) {
  return with_job_paths(files_.list(local_path(directory)));
}

Status JobDirectory::make_directories(const Path& path) {
  if (const Result<FileInfo> found = info(path); found && found->is_directory) {
    return {};
  }
  // Fail if the parent is gone, so that a directory that someone has deleted is not made again.
  STOKER_TRY(info(path.parent_path()));
  STOKER_TRY(with_job_paths(files_.make_directories(local_path(path))));
  give_job_modes(path, ACCESSPERMS);
  return {};
}

Status JobDirectory::rename(const Path& from, const Path& to) {
  return with_job_paths(files_.rename(local_path(from), local_path(to)));
}

Status JobDirectory::link(const Path& from, const Path& to) {
  return with_job_paths(files_.link(local_path(from), local_path(to)));
}

Status JobDirectory::remove(const Path& path) {
  return with_job_paths(files_.remove(local_path(path)));
}

Status JobDirectory::remove_if_empty(const Path& directory) {
  return with_job_paths(files_.remove_if_empty(local_path(directory)));
}

Status JobDirectory::sync_directory(const Path& directory) {
  return with_job_paths(files_.sync_directory(local_path(directory)));
}

bool JobDirectory::is_link(const Path& path) const {
  std::error_code missing;
  return std::filesystem::is_symlink(local_path(path), missing);
}

bool JobDirectory::is_mount_point(const Path& path) const {
  struct statx status{};
  return ::statx(AT_FDCWD, local_path(path).c_str(), AT_SYMLINK_NOFOLLOW, 0, &status) == 0 &&
         (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
}

Status JobDirectory::remove_link(const Path& path) {
  if (::unlink(local_path(path).c_str()) != 0 && errno != ENOENT && errno != EISDIR) {
    return fail_errno("cannot remove {}", path);
  }
  return {};
}

Status JobDirectory::sync_ancestors() {
  Path ancestor = root_;
  for (Path name = path_; name.has_relative_path(); name = name.parent_path()) {
    ancestor /= "..";
    const Status synced = files_.sync_directory(ancestor);
    // Ignore a folder that this user may not open. The job cannot have made it, so it needs no
    // sync.
    if (!synced && synced.error().code == Code::kStorageError) {
      return within(fmt::format("cannot sync {}", name.parent_path()),
                    with_job_paths(synced).error());
    }
  }
  return {};
}

bool JobDirectory::is_deleted() const {
  struct stat status{};
  return ::stat(root_.c_str(), &status) == 0 ? status.st_nlink == 0 : errno == ENOENT;
}

}  // namespace stoker::checkpoint
