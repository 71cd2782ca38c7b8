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
/// A lone checkpoint, which takes up the store's whole directory.
struct FolderDestination {
  std::shared_ptr<PosixStore> store;
};
/// A lone file in the store's directory.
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
  /// The folder for the notices of `notices.h`, by which stagers on different nodes tell each other
  /// that a part will not come.
  [[nodiscard]] Path notice_folder() const;
  [[nodiscard]] bool is_same_as(const Destination& other) const;

  /// These check that the job may still change the destination. They block. They fail with
  /// `NotFound` if the directory is gone, and for a step also as the claim's methods do.
  [[nodiscard]] Status check_may_write() const;
  [[nodiscard]] Status check_may_commit() const;

 private:
  std::variant<StepDestination, FolderDestination, FileDestination> kind_;
};

/// Why a save will never commit.
struct Refusal {
  Error error;
  bool skipped = false;  ///< It was left out by policy, which is not a failure.
};

}  // namespace stoker::checkpoint
