#pragma once

#include <memory>

#include "services/host/service.h"

namespace stoker::cache {

std::unique_ptr<host::Service> make_service();

}  // namespace stoker::cache
