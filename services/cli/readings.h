#pragma once

#include <map>
#include <string>
#include <vector>

#include "services/stack/home.h"

namespace stoker::cli {

/// One daemon's state at one moment.
struct Reading {
  /// The daemon's pid, or zero if it is not running.
  pid_t pid = 0;
  std::string version{};
  /// Why the daemon is unhealthy. It is empty if all is well.
  std::string problem{};
  /// Why its last reload kept the old config or keys, if it did.
  std::string reload_problem{};
  /// The config keys, such as "listen, upstream", whose new values take a restart.
  std::string keys_awaiting_restart{};
  /// Says that its program has changed on disk, if it has.
  std::string outdated{};
  /// The pid of a private daemon that runs beside this one of the system's, or zero.
  pid_t private_twin = 0;
  /// The value of each series, such as `stoker_cache_lookups_total{result="hit"}`.
  std::map<std::string, double, std::less<>> metrics{};

  /// Adds up the series that have this name, whatever their labels. A name with labels selects just
  /// that series.
  double sum(std::string_view name) const;

  struct Series {
    std::map<std::string, std::string> labels;
    double value = 0;
  };
  /// Returns each series that has this name and any labels.
  std::vector<Series> series(std::string_view name) const;
};

/// Lists the trouble that a daemon is working around, such as an upstream cache that is down.
std::vector<std::string> warnings_of(const Reading& reading);

/// Finds the home, and refuses one that is another user's, since its running daemons would look
/// stopped from here.
Result<Home> own_home();

/// Asks a daemon for its status and metrics. It never starts one.
Reading read_daemon(const Home& home, Daemon daemon, Duration timeout = 2s);

}  // namespace stoker::cli
