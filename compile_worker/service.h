#pragma once

#include <memory>

#include "services/host/service.h"

namespace stoker::compile {

std::unique_ptr<host::Service> make_service();

}  // namespace stoker::compile
