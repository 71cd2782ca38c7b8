#include "services/client/model/zip_archive.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <zip.h>

#include "common/text.h"

namespace stoker::model {
namespace {

bool leaves_archive(const std::string& name) {
  return name.starts_with('/') || name.find('\\') != std::string::npos ||
         ("/" + name + "/").find("/../") != std::string::npos;
}

}  // namespace

Result<ZipArchive> ZipArchive::open(const Path& path) {
  ZipArchive archive;
  archive.file_ = Fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!archive.file_ || ::fstat(archive.file_.get(), &status) != 0) {
    return fail_errno("cannot open it");
  }
  if (!S_ISREG(status.st_mode)) {
    return fail(Code::kInvalidArgument, "it is not a file; a model is one .pt2 archive");
  }
  int code = 0;
  zip_t* const opened = ::zip_open(archive.stable_path().c_str(), ZIP_RDONLY, &code);
  if (opened == nullptr) {
    zip_error_t error;
    ::zip_error_init_with_code(&error, code);
    const std::string reason = ::zip_error_strerror(&error);
    ::zip_error_fini(&error);
    return fail(Code::kCorrupt, "it is truncated, or is not a .pt2 archive ({})", reason);
  }
  archive.zip_.reset(opened, ::zip_discard);
  STOKER_TRY(archive.list());
  return archive;
}

Status ZipArchive::list() {
  const auto count = static_cast<uint64_t>(::zip_get_num_entries(zip_.get(), 0));
  if (count > kMaxMembers) {
    return fail(Code::kInvalidArgument, "it has {} members, and the limit is {}", count,
                kMaxMembers);
  }
  std::string folder;
  for (uint64_t index = 0; index < count; ++index) {
    zip_stat_t member{};
    if (::zip_stat_index(zip_.get(), index, ZIP_FL_ENC_RAW, &member) != 0) {
      return fail(Code::kCorrupt, "its directory is damaged ({})", ::zip_strerror(zip_.get()));
    }
    const std::string name = member.name;
    if (leaves_archive(name)) {
      return fail(Code::kCorrupt, "its member \"{}\" has a path that leaves the archive",
                  printable(name));
    }
    if (index == 0) {
      folder = name.substr(0, name.find('/') + 1);
    }
    if (folder.empty() || !name.starts_with(folder)) {
      return fail(Code::kCorrupt, "it is not a .pt2 archive, whose members lie in one folder");
    }
    if (!members_.emplace(name.substr(folder.size()), Member{index, {member.size}, member.crc})
             .second) {
      return fail(Code::kCorrupt, "it has two members named \"{}\"", printable(name));
    }
  }
  return {};
}

Result<ZipArchive::Reader> ZipArchive::reader(const std::string& name) const {
  Reader reader;
  reader.name_ = name;
  const auto member = members_.find(name);
  if (member == members_.end()) {
    return reader.damaged("it is missing");
  }
  zip_file_t* const file = ::zip_fopen_index(zip_.get(), member->second.index, 0);
  if (file == nullptr) {
    return reader.damaged(::zip_strerror(zip_.get()));
  }
  reader.file_.reset(file, ::zip_fclose);
  return reader;
}

Result<std::string> ZipArchive::read(const std::string& name, Bytes limit) const {
  STOKER_ASSIGN(Reader member, reader(name));
  const Bytes size = members_.at(name).size;
  if (size > limit) {
    return fail(Code::kInvalidArgument, "its member \"{}\" has {}, and the limit is {}",
                printable(name), size, limit);
  }
  std::string contents(size.count, '\0');
  STOKER_TRY(member.read(std::as_writable_bytes(std::span(contents))));
  STOKER_TRY(member.finish());
  return contents;
}

Status ZipArchive::Reader::read(std::span<std::byte> into) {
  while (!into.empty()) {
    const zip_int64_t count = ::zip_fread(file_.get(), into.data(), into.size());
    if (count <= 0) {
      return damaged(count == 0 ? "it ends early" : ::zip_file_strerror(file_.get()));
    }
    into = into.subspan(static_cast<std::size_t>(count));
  }
  return {};
}

Status ZipArchive::Reader::finish() {
  char more = 0;
  const zip_int64_t count = ::zip_fread(file_.get(), &more, 1);
  return count == 0 ? Status()
                    : damaged(count > 0 ? "it is too long" : ::zip_file_strerror(file_.get()));
}

Error ZipArchive::Reader::damaged(std::string_view how) const {
  return fail(Code::kCorrupt, "its member \"{}\" is damaged: {}", printable(name_), how);
}

}  // namespace stoker::model
