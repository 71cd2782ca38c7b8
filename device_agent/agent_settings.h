#pragma once

#include <cstdint>
#include <string>

#include "common/bytes.h"
#include "common/clock.h"

namespace stoker::agent {

/// The `[agent]` section. `AgentService::declare` says what each key means.
struct AgentSettings {
  Duration launch_timeout = 60s;
  Duration hold_limit = 60s;
  Bytes memory_limit;
  Bytes client_quota;
  Bytes cache_limit = mebibytes(512);
  Bytes published_limit;
  Bytes executor_memory = gibibytes(4);
  int64_t threads = 0;
  int64_t max_clients = 256;
  std::string plugins;
  std::string libtorch;
};

}  // namespace stoker::agent
