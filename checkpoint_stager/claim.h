#pragma once

#include <memory>
#include <string>

#include "checkpoint_stager/destination.h"
#include "common/fd.h"
#include "services/client/checkpoint/steps.h"

namespace stoker::checkpoint {

/// One rank's hold on a directory of steps. While any lives, on any node that shares the file
/// system's locks, other attempts are refused. An object store has no locks; there the claim only
/// checks for a `WriterLease`.
struct Claim {
  std::string directory_id;
  std::shared_ptr<Fd> lock;
  std::vector<Step> steps;  ///< What the directory held.
};

/// Makes the directory and its id if need be, unless it must still have `required_id`.
Result<Claim> claim_directory(FileSystem& files, const Path& directory, const std::string& attempt,
                              const std::string& required_id);

/// Empty if the directory has none.
Result<std::string> read_directory_id(FileSystem& files, const Path& directory);

/// `NotFound` if the directory that the save was meant for has been deleted or replaced.
Status check_still_there(FileSystem& files, const Destination& destination);

}  // namespace stoker::checkpoint
