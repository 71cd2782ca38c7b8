#pragma once

#include <map>
#include <string>

#include "services/host/settings.h"
#include "services/stack/home.h"

namespace stoker::host {

/// Where a daemon's settings come from. Flags win over the environment, and that over the file.
struct ConfigSources {
  Daemon daemon{};
  Path file{};
  /// Whether it is an error for the file to be missing.
  bool file_required = false;
  /// By key.
  std::map<std::string, std::string> flags{};
};

/// Puts every value in effect, or none. An error names the file, line and key, or the flag or
/// variable. Other daemons' sections are left for them to check.
Status load_config(const Settings& settings, const ConfigSources& sources);

/// A warning for each variable that is nearly a setting's. Such a one is no error, since others
/// share the prefix: Kubernetes sets STOKER_CACHE_PORT for a service of that name.
std::vector<std::string> misspelt_variables(const Settings& settings, Daemon daemon);

/// The values in effect, as a config file.
std::string print_config(const Settings& settings, Daemon daemon);

/// "--size-cap" for `size_cap`.
std::string flag_of(std::string key);

}  // namespace stoker::host
