#pragma once

#include <variant>

#include "checkpoint_stager/storage/claim.h"
#include "checkpoint_stager/storage/posix_store.h"

namespace stoker::checkpoint {

/// A step of a claimed directory.
struct StepDestination {
  std::shared_ptr<Claim> claim;
  int64_t step = 0;
};
/// A checkpoint that is the store's whole directory.
struct FolderDestination {
  std::shared_ptr<PosixStore> store;
};
/// One archive in the store's directory.
struct FileDestination {
  std::shared_ptr<PosixStore> store;
  Path name;
};

/// Where one save goes: the stager's side of a `Target`. Copies may be used on any thread.
class Destination {
 public:
  template <class Kind>
  explicit Destination(Kind kind) : kind_(std::move(kind)) {}

  /// Null unless it is of that kind.
  template <class Kind>
  [[nodiscard]] const Kind* as() const {
    return std::get_if<Kind>(&kind_);
  }
  /// Null unless it is a step.
  [[nodiscard]] std::shared_ptr<Claim> claim() const;
  [[nodiscard]] StepStore& store() const;
  /// The folder or the file, as the job names it.
  [[nodiscard]] Path path() const;
  /// Where ranks on different nodes leave word for each other.
  [[nodiscard]] Path notice_folder() const;
  [[nodiscard]] bool is_same_as(const Destination& other) const;

  /// These block. They fail if the directory is gone, or as the claim's methods do.
  [[nodiscard]] Status check_may_write() const;
  [[nodiscard]] Status check_may_commit() const;

 private:
  std::variant<StepDestination, FolderDestination, FileDestination> kind_;
};

/// Why a save will never commit.
struct Refusal {
  Error error;
  bool skipped = false;  ///< It was left out by policy, which is no failure.
};

}  // namespace stoker::checkpoint
