#pragma once

#include <map>
#include <string>
#include <vector>

#include "services/stack/home.h"

namespace stoker::cli {

/// One daemon's state at one moment.
struct Reading {
  /// Zero if it is not running.
  pid_t pid = 0;
  std::string version{};
  /// Empty if it is healthy.
  std::string problem{};
  /// Why its last reload kept the old config or keys, if it did.
  std::string reload_problem{};
  /// Such as "listen, upstream".
  std::string keys_awaiting_restart{};
  /// By series, such as `stoker_cache_lookups_total{result="hit"}`.
  std::map<std::string, double, std::less<>> metrics{};

  /// Of the series that have this name, whatever their labels; or of the one that is this text.
  double sum(std::string_view name) const;
};

/// What a healthy daemon is making do without.
std::vector<std::string> warnings_of(const Reading& reading);

/// Refuses another user's home, where running daemons would look like none.
Result<Home> own_home();

/// Starts no daemon.
Reading read_daemon(const Home& home, Daemon daemon, Duration patience = 2s);

}  // namespace stoker::cli
