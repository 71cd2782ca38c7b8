#include "common/files/temporary_directory.h"

#include <cstdlib>

namespace stoker {

Result<TemporaryDirectory> TemporaryDirectory::create(const Path& parent) {
  std::error_code unusable;
  Path base = parent.empty() ? std::filesystem::temp_directory_path(unusable) : parent;
  if (unusable) {
    base = "/tmp";  // TMPDIR names a missing folder. Compilers fall back to /tmp too.
  }
  std::string path = std::filesystem::absolute(base, unusable) / "stoker-XXXXXX";
  if (::mkdtemp(path.data()) == nullptr) {
    return fail_errno("cannot make a directory in {}", base);
  }
  return TemporaryDirectory(path);
}

TemporaryDirectory::~TemporaryDirectory() {
  if (!path_.empty()) {
    std::ignore = local_file_system().remove(path_);
  }
}

Status TemporaryDirectory::write(const Path& name, std::string_view contents) const {
  FileSystem& files = local_file_system();
  const Path path = path_ / name;
  STOKER_TRY(files.make_directories(path.parent_path()));
  STOKER_ASSIGN(const auto file, files.open(path, OpenMode::kCreate, Caching::kBuffered));
  return file->write_at(0, bytes_of(contents));
}

}  // namespace stoker
