#include "services/client/compile/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include "common/fd.h"
#include "common/random.h"
#include "services/contracts/compile/memo.h"

namespace stoker::compile {

Status write_output(const Path& path, std::string_view bytes, bool executable) {
  const FileStamp existing = FileStamp::of(path);
  const bool in_place = existing.mode != 0 && !existing.is_file();
  const Path written = in_place ? path : path.parent_path() / (".stoker-" + random_hex(8));
  const Fd file(::open(written.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, executable ? 0777 : 0666));
  if (!file) {
    return fail_errno("cannot write {}", path);
  }
  Status status = write_all(file.get(), bytes_of(bytes));
  if (!status) {
    status = within(path.native(), status.error());
  }
  if (in_place) {
    return status;
  }
  if (status && std::rename(written.c_str(), path.c_str()) != 0) {
    status = fail_errno("cannot write {}", path);
  }
  if (!status) {
    ::unlink(written.c_str());
  }
  return status;
}

}  // namespace stoker::compile
