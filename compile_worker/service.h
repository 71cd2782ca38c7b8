#pragma once

#include <memory>

#include "services/host/service.h"

namespace stoker::compile {

/// Makes `stoker-compile`, for `host::run_daemon` to run.
std::unique_ptr<host::Service> make_service();

}  // namespace stoker::compile
