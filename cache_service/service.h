#pragma once

#include <memory>

#include "services/host/service.h"

namespace rocksdb {
class Env;
}

namespace stoker::cache {

/// Makes `stoker-cache`, for `host::run_daemon` to run. `environment` is RocksDB's view of the file
/// system. It is null except in tests, which use it to inject faults, and must outlive the service.
std::unique_ptr<host::Service> make_service(rocksdb::Env* environment = nullptr);

}  // namespace stoker::cache
