#include <fmt/format.h>

#include <CLI/CLI.hpp>

#include "common/bytes.h"
#include "common/process/subprocess.h"
#include "services/cli/commands/commands.h"
#include "services/cli/json.h"
#include "stoker/device.h"

namespace stoker::cli {
namespace {

void print_devices_as_json(const DeviceList& list) {
  Json report{{"devices", Json::array()}, {"absent", list.absent}, {"published", Json::array()}};
  for (const DeviceInfo& device : list.devices) {
    report["devices"].push_back({{"name", device.name},
                                 {"model", device.model},
                                 {"uuid", device.uuid},
                                 {"target", device.target},
                                 {"compute_units", device.compute_units},
                                 {"memory_bytes", device.memory_bytes},
                                 {"reserved_bytes", device.reserved_bytes},
                                 {"clients", device.clients},
                                 {"healthy", device.lost.empty()},
                                 {"problem", or_null(device.lost)},
                                 {"faults", device.faults},
                                 {"last_fault", or_null(device.last_fault)}});
  }
  for (const PublishedInfo& tensor : list.published) {
    report["published"].push_back({{"name", tensor.name},
                                   {"device", tensor.device},
                                   {"dtype", data_type_name(tensor.dtype)},
                                   {"shape", tensor.shape},
                                   {"bytes", tensor.bytes}});
  }
  fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
}

void print_devices(const DeviceList& list) {
  for (const DeviceInfo& device : list.devices) {
    fmt::print("{:<8} {}, {} compute units, {}\n", device.name.substr(0, device.name.find('@')),
               device.model, device.compute_units, Bytes{device.memory_bytes});
    fmt::print("{:<8} {}; clients: {}; reserved: {}; faults: {}\n", "",
               device.lost.empty() ? "healthy" : device.lost, device.clients,
               Bytes{device.reserved_bytes}, device.faults);
    if (!device.last_fault.empty()) {
      fmt::print("{:<8} last fault: {}\n", "", device.last_fault);
    }
    for (const PublishedInfo& tensor : list.published) {
      if (tensor.device == device.name) {
        fmt::print("{:<8} published \"{}\": {}[{}], {}\n", "", tensor.name,
                   data_type_name(tensor.dtype), fmt::join(tensor.shape, ", "),
                   Bytes{tensor.bytes});
      }
    }
  }
  for (const auto& [backend, reason] : list.absent) {
    fmt::print("{:<8} none: {}\n", backend, reason);
  }
}

struct ListOptions {
  bool as_json = false;
  std::optional<std::string> address;
};

Result<int> devices(const ListOptions& options) {
  STOKER_ASSIGN(const DeviceList list, list_devices({}, options.address));
  options.as_json ? print_devices_as_json(list) : print_devices(list);
  return 0;
}

/// Comparing results of every data type is PyTorch's job, so the tuner is in the Python package.
Result<int> tune(std::vector<std::string> arguments) {
  return become_python("tune", "stoker._device.tune_command", std::move(arguments));
}

}  // namespace

void add_device_commands(Commands& commands) {
  const auto options = std::make_shared<ListOptions>();
  CLI::App& listing = commands.add(
      "devices", "List the agent's devices, their health and what is published on them",
      "stoker devices --json", [options] { return devices(*options); });
  listing.add_flag("--json", options->as_json, "Report as JSON");
  listing.add_option("--at", options->address, "Ask the agent of another host")
      ->type_name("KEY@HOST:PORT");

  const auto tuner = std::make_shared<CLI::App*>();
  *tuner = &commands.add("tune", "Find the fastest right variant of a kernel", "stoker tune --help",
                         [tuner] { return tune((*tuner)->remaining()); });
  (*tuner)->prefix_command()->set_help_flag();
}

}  // namespace stoker::cli
