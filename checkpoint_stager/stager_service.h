#pragma once

#include <memory>

#include "services/host/service.h"

namespace stoker::checkpoint {

/// The checkpoint stager, for `host::run_daemon`.
std::unique_ptr<host::Service> make_stager_service();

}  // namespace stoker::checkpoint
