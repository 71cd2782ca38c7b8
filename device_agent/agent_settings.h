#pragma once

#include <cstdint>
#include <string>

#include "common/bytes.h"
#include "common/clock.h"

namespace stoker::agent {

/// The `[agent]` section of the config file. `AgentService::declare` in agent_service.cpp says what
/// each key means, and what 0 stands for. A reload changes the values in place on the event loop's
/// thread, so read them only there.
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
  std::string onnxruntime;
};

}  // namespace stoker::agent
