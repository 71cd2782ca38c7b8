#pragma once

#include <memory>

#include "services/host/service.h"

namespace rocksdb {
class Env;
}

namespace stoker::cache {

/// `environment` is RocksDB's file system, or null for the real one. It must outlive the service.
std::unique_ptr<host::Service> make_service(rocksdb::Env* environment = nullptr);

}  // namespace stoker::cache
