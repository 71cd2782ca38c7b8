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
  /// The values given as flags, under their config keys.
  std::map<std::string, std::string> flags{};
};

/// Reads the settings and puts them all in effect, or none if any is wrong. An error names the
/// file, line and key, or the flag or variable. Other daemons' sections are left for them to check.
Status load_config(const Settings& settings, const ConfigSources& sources);

/// Returns a warning for each environment variable whose name is close to a setting's. It is only a
/// warning because others use the same prefix: Kubernetes sets STOKER_CACHE_PORT for a service of
/// that name.
std::vector<std::string> misspelt_variables(const Settings& settings, Daemon daemon);

/// Returns the values in effect, written as a config file.
std::string print_config(const Settings& settings, Daemon daemon);

/// Returns a key's flag, such as "--size-cap" for `size_cap`.
std::string flag_of(std::string key);

}  // namespace stoker::host
