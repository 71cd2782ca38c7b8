#include "common/files/file_system.h"

#include <algorithm>
#include <new>

#include "common/random.h"

namespace stoker {
namespace {

Status write_and_rename(FileSystem& files, const Path& draft, const Path& path, ByteView contents,
                        Durability durability) {
  STOKER_ASSIGN(auto file, files.open(draft, OpenMode::kCreateNew, Caching::kBuffered));
  STOKER_TRY(file->write_at(0, contents));
  if (durability == Durability::kSynced) {
    STOKER_TRY(file->sync());
  }
  file.reset();
  return files.rename(draft, path);
}

}  // namespace

Result<std::string> read_file(FileSystem& files, const Path& path, Bytes limit) {
  STOKER_ASSIGN(const auto file, files.open(path, OpenMode::kRead, Caching::kBuffered));
  STOKER_ASSIGN(const Bytes size, file->size());
  if (size > limit) {
    return fail(Code::kInvalidArgument, "{} is {}, over the limit of {}", path, size, limit);
  }
  std::string contents;
  try {
    contents.resize(size.count);
  } catch (const std::bad_alloc&) {
    return fail(Code::kOutOfMemory, "{} is {}, more than this process has memory for", path, size);
  }
  STOKER_ASSIGN(const std::size_t count,
                file->read_at(0, std::as_writable_bytes(std::span(contents))));
  contents.resize(count);
  return contents;
}

Status FileSystem::replace(const Path& path, ByteView contents, Durability durability) {
  FileSystem& files = *this;
  const Path directory = path.has_parent_path() ? path.parent_path() : ".";
  const Path draft = directory / fmt::format(".{}.tmp", random_hex(8));
  if (const Status written = write_and_rename(files, draft, path, contents, durability); !written) {
    (void)files.remove(draft);
    return within(fmt::format("cannot write {}", path), written.error());
  }
  return durability == Durability::kSynced ? files.sync_directory(directory) : Status();
}

}  // namespace stoker

fmt::appender fmt::formatter<stoker::Path>::format(const stoker::Path& path,
                                                   fmt::format_context& context) const {
  return std::copy(path.native().begin(), path.native().end(), context.out());
}
