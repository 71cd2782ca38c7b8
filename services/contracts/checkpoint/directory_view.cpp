#include "services/contracts/checkpoint/directory_view.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "common/digest.h"
#include "common/resources.h"
#include "services/contracts/checkpoint/read_retry.h"
#include "services/object_store/account.h"
#include "services/object_store/storage.h"
#include "services/object_store/url.h"

namespace stoker::checkpoint {
namespace {

/// Two stores may each have a bucket of one name, so the endpoint is part of the identity.
Result<DirectoryView> view_prefix(const Path& url) {
  DirectoryView view{.path = url};
  STOKER_ASSIGN(view.account, s3::process_storage().hand_over_account());
  STOKER_ASSIGN(const s3::Account account, s3::find_account(view.account));
  view.identity = Digest::of(fmt::format("{} {}", account.endpoint, url)).hex().substr(0, 32);
  return view;
}

Result<DirectoryView> view_local(const Path& path) {
  Fd directory(::open(path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  struct stat status{};
  if (!directory || ::fstat(directory.get(), &status) != 0) {
    return fail_errno("cannot open {}", path);
  }
  DirectoryView view{path, fmt::format("{}.{}", status.st_dev, status.st_ino),
                     std::make_shared<Fd>(std::move(directory))};
  if (::getxattr(path.c_str(), "system.posix_acl_default", nullptr, 0) > 0) {
    view.modes.umask.reset();
  } else {
    view.modes.umask = process_usage().umask;
  }
  if ((status.st_mode & S_ISGID) == 0) {
    view.modes.group = ::getegid();
  }
  return view;
}

}  // namespace

Result<DirectoryView> view_directory(const Path& path) {
  return s3::is_url(path) ? view_prefix(path) : with_retries([&] { return view_local(path); });
}

Result<DirectoryView> make_and_view_directory(const Path& path) {
  Result<DirectoryView> view = view_directory(path);
  if (view || view.error().code != Code::kNotFound) {
    return view;
  }
  STOKER_TRY(local_file_system().make_directories(path));
  return view_directory(path);
}

}  // namespace stoker::checkpoint
