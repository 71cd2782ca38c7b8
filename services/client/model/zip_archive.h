#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>

#include "common/fd.h"
#include "common/files/file_system.h"

struct zip;
struct zip_file;

namespace stoker::model {

/// A ZIP file whose members all lie in one folder, as PyTorch writes them. Names here leave that
/// folder out. Damage is `Corrupt`. Not thread-safe.
class ZipArchive {
 public:
  static constexpr uint64_t kMaxMembers = 1'000'000;

  struct Member {
    uint64_t index = 0;
    Bytes size;
  };

  /// Reads one member from its start. It must not outlive the archive.
  class Reader {
   public:
    /// Fills all of `into`.
    Status read(std::span<std::byte> into);
    /// Once every byte has been read, checks the member's CRC.
    Status finish();

   private:
    friend class ZipArchive;
    Error damaged(std::string_view how) const;

    std::string name_;
    std::shared_ptr<zip_file> file_;
  };

  /// Refuses an archive in which any name is repeated, or would lead out of it.
  static Result<ZipArchive> open(const Path& path);

  const std::map<std::string, Member>& members() const { return members_; }
  Result<Reader> reader(const std::string& name) const;
  Result<std::string> read(const std::string& name, Bytes limit) const;
  /// Names the open file, whatever becomes of its path.
  std::string stable_path() const { return fmt::format("/proc/self/fd/{}", file_.get()); }

 private:
  Status list();

  Fd file_;
  std::shared_ptr<zip> zip_;
  std::map<std::string, Member> members_;
};

}  // namespace stoker::model
