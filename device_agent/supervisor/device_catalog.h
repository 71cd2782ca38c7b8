#pragma once

#include <list>
#include <string>
#include <string_view>
#include <vector>

#include "device_agent/supervisor/managed_device.h"

namespace stoker::agent {

/// The back ends and their devices. A back end is first asked for its devices when a client wants
/// one, since waking a GPU's driver takes seconds. Devices last as long as the catalog.
class DeviceCatalog {
 public:
  struct Family {
    const StokerBackend* backend;
    std::string source;
    std::list<ManagedDevice> devices{};
    /// Why there is no device, once that has been asked.
    std::string absent{};
  };

  DeviceCatalog(const host::Context& host, const AgentSettings& settings)
      : host_(host), settings_(settings) {}

  /// `source` is as for `load_backend`.
  Status add_backend(const std::string& source);
  /// Adds each plug-in in the installation's libexec/stoker/backends whose name is still free. One
  /// that does not load is only logged.
  void add_installed_backends();
  /// `name` is a back end's, alone or followed by a colon and an ordinal or a UUID.
  Result<ManagedDevice*> find(std::string_view name);
  /// Asks every back end.
  const std::list<Family>& survey();
  /// The devices found so far.
  std::vector<ManagedDevice*> known();

 private:
  void discover(Family& family);

  const host::Context host_;
  const AgentSettings& settings_;
  std::list<Family> families_;
};

}  // namespace stoker::agent
