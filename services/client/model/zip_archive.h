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

/// A ZIP file opened for reading, whose members all lie in one top folder, as PyTorch writes them.
/// Members' names here omit that folder. A missing or damaged member is `Corrupt`, and errors call
/// the archive "it". Not thread-safe.
class ZipArchive {
 public:
  static constexpr uint64_t kMaxMembers = 1'000'000;

  struct Member {
    uint64_t index = 0;
    /// The uncompressed size.
    Bytes size;
    uint32_t crc = 0;
  };

  /// Reads one member from its start. It must not outlive the archive.
  class Reader {
   public:
    /// Reads the next bytes, and fails unless they fill `into`.
    Status read(std::span<std::byte> into);
    /// Checks that the member has ended and that its CRC matches. Until then, its bytes are
    /// unverified.
    Status finish();

   private:
    friend class ZipArchive;
    Error damaged(std::string_view how) const;

    std::string name_;
    std::shared_ptr<zip_file> file_;
  };

  /// Refuses an archive in which a name is repeated, or is a path that leads out of the archive.
  static Result<ZipArchive> open(const Path& path);

  const std::map<std::string, Member>& members() const { return members_; }
  Result<Reader> reader(const std::string& name) const;
  /// Reads and verifies a whole member. `InvalidArgument` if it is larger than `limit`.
  Result<std::string> read(const std::string& name, Bytes limit) const;
  /// A path to the open file, which stays valid if the original is renamed, replaced or deleted.
  std::string stable_path() const { return fmt::format("/proc/self/fd/{}", file_.get()); }

 private:
  Status list();

  Fd file_;
  std::shared_ptr<zip> zip_;
  std::map<std::string, Member> members_;
};

}  // namespace stoker::model
