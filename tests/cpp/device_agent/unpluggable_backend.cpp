// Its device is lost for as long as the file that UNPLUGGED names exists.
#include <unistd.h>

#include <cstdlib>

#include "device_agent/backends/backend.h"

const StokerBackend* stoker_backend() {
  using stoker::agent::cpu_backend;
  static StokerBackend backend = *cpu_backend();
  backend.abi_major = PLUGIN_ABI_MAJOR;
  backend.name = "plug";
  backend.describe_device = [](uint32_t ordinal, StokerDeviceInfo* info, StokerError* error) {
    const char* marker = std::getenv("UNPLUGGED");
    return marker != nullptr && ::access(marker, F_OK) == 0
               ? stoker::agent::refuse(STOKER_DEVICE_LOST, error, "it fell off the bus")
               : cpu_backend()->describe_device(ordinal, info, error);
  };
  return &backend;
}
