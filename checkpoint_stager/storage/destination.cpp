#include "checkpoint_stager/storage/destination.h"

#include "services/contracts/checkpoint/file_names.h"

namespace stoker::checkpoint {

std::shared_ptr<Claim> Destination::claim() const {
  const auto* step = as<StepDestination>();
  return step != nullptr ? step->claim : nullptr;
}

StepStore& Destination::store() const {
  if (const auto* step = as<StepDestination>()) {
    return step->claim->store();
  }
  const auto* folder = as<FolderDestination>();
  return folder != nullptr ? *folder->store : *as<FileDestination>()->store;
}

Path Destination::path() const {
  if (const auto* step = as<StepDestination>()) {
    return store().path() / step_directory_name(step->step);
  }
  const auto* file = as<FileDestination>();
  return file != nullptr ? store().path() / file->name : store().path();
}

Path Destination::notice_folder() const {
  return claim() ? store().control_folder() : store().path();
}

bool Destination::is_same_as(const Destination& other) const {
  // Ranks in containers of their own may have different paths for one directory.
  return store().identity() == other.store().identity() &&
         (as<FolderDestination>() != nullptr || path().filename() == other.path().filename());
}

Status Destination::check_may_write() const {
  if (claim()) {
    return claim()->check_may_write();
  }
  return store().is_deleted() ? fail(Code::kNotFound, "{} was deleted or replaced", store().path())
                              : Status();
}

Status Destination::check_may_commit() const {
  return claim() ? claim()->check_may_commit() : check_may_write();
}

}  // namespace stoker::checkpoint
