#pragma once

#include <memory>

#include "services/host/service.h"

namespace stoker::checkpoint {

/// Makes the checkpoint stager, for `host::run_daemon`. docs/checkpoints/internals.md describes how
/// its parts work together.
std::unique_ptr<host::Service> make_stager_service();

}  // namespace stoker::checkpoint
