#include "services/rpc/endpoint.h"

#include <fcntl.h>
#include <unistd.h>

namespace stoker::rpc {
namespace {

// The lock is a POSIX record lock, because that kind names its holder and children do not inherit
// it.
constexpr struct flock kWholeFile{
    .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = 0, .l_len = 0, .l_pid = 0};

std::optional<pid_t> holder_of(const Fd& file) {
  struct flock found = kWholeFile;
  if (!file || ::fcntl(file.get(), F_GETLK, &found) != 0 || found.l_type == F_UNLCK) {
    return std::nullopt;
  }
  return found.l_pid;
}

}  // namespace

Result<Fd> Endpoint::lock() const {
  const Path path = lock_file();
  Fd file(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0640));
  if (file && ::fcntl(file.get(), F_SETLK, &kWholeFile) == 0) {
    return file;
  }
  if (file && (errno == EAGAIN || errno == EACCES)) {
    return fail(Code::kAlreadyExists, "stoker-{} is already running in {}, as process {}", name,
                directory, holder_of(file).value_or(0));
  }
  return fail_errno("cannot lock {}", path);
}

std::optional<pid_t> Endpoint::holder() const {
  return holder_of(Fd(::open(lock_file().c_str(), O_RDONLY | O_CLOEXEC)));
}

Result<SocketPaths> SocketPaths::open(const Endpoint& endpoint) {
  SocketPaths paths;
  paths.directory_ = Fd(::open(endpoint.directory.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!paths.directory_) {
    return fail_errno("cannot open {}", endpoint.directory);
  }
  paths.stem_ = fmt::format("/proc/self/fd/{}/{}", paths.directory_.get(), endpoint.name);
  return paths;
}

Result<SocketPaths> SocketPaths::find(const Endpoint& endpoint) {
  STOKER_ASSIGN(SocketPaths paths, open(endpoint));
  if (::access((paths.stem_ + ".rpc").c_str(), F_OK) != 0) {
    return fail_errno("cannot connect");
  }
  return paths;
}

}  // namespace stoker::rpc
