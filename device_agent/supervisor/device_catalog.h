#pragma once

#include <list>
#include <string>
#include <string_view>
#include <vector>

#include "device_agent/supervisor/managed_device.h"

namespace stoker::agent {

/// The back ends and their devices. A back end is not asked for its devices until a client wants
/// one, since initialising a GPU's driver takes seconds. A device lives as long as the catalog, and
/// the settings must outlive both. Use it only on the event loop's thread.
class DeviceCatalog {
 public:
  /// A back end, and the devices that it has reported.
  struct Backend {
    const StokerBackend* backend;
    /// What `load_backend` was given. Executors load the back end by the same name.
    std::string source;
    std::list<ManagedDevice> devices{};
    /// Why the back end has no device. It is empty until the back end has been asked.
    std::string absent{};
  };

  DeviceCatalog(const host::Context& host, const AgentSettings& settings)
      : host_(host), settings_(settings) {}

  /// Loads the back end that `source` names, as `load_backend` does. `AlreadyExists` if another has
  /// the same name.
  Status add_backend(const std::string& source);
  /// Adds each plug-in in the installation's libexec/stoker/backends whose name is not yet taken. A
  /// plug-in that cannot be loaded is logged and skipped.
  void add_installed_backends();
  /// Finds a device by a name such as "cpu", "cuda:1" or "cuda:UUID". `InvalidArgument` if there is
  /// no such back end, and `Unavailable` if it has no such device.
  Result<ManagedDevice*> find(std::string_view name);
  /// Asks every back end for its devices, which may block for seconds, and returns them all.
  const std::list<Backend>& discover_all();
  /// Returns the devices found so far, without asking any back end.
  std::vector<ManagedDevice*> known();

 private:
  void discover(Backend& entry);

  const host::Context host_;
  const AgentSettings& settings_;
  std::list<Backend> backends_;
};

}  // namespace stoker::agent
