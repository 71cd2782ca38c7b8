#include "services/stack/log_file.h"

#include <fcntl.h>

namespace stoker {
namespace {

constexpr Bytes kLogRotationSize = mebibytes(16);

}  // namespace

Result<Fd> open_log(const Path& path) {
  FileSystem& files = local_file_system();
  if (const auto log = files.info(path); log && log->size > kLogRotationSize) {
    (void)files.rename(path, path.native() + ".1");
  }
  Fd log(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  if (!log) {
    return fail_errno("cannot open {}", path);
  }
  return log;
}

}  // namespace stoker
