#pragma once

#include <variant>

#include "services/host/config.h"

namespace stoker::host {

/// What a daemon's flags ask for.
struct CommandLine {
  /// Its `file` is empty unless --config named one.
  ConfigSources config;
  bool check_config = false;
  bool print_config = false;
  /// Whether a client started the daemon, which then detaches and reports back when it is ready.
  bool is_private = false;
};

/// Parses a daemon's flags. If they ask for help or are wrong, it prints that and returns the exit
/// status instead.
std::variant<CommandLine, int> parse_command_line(Daemon daemon, const Settings& settings, int argc,
                                                  char** argv);

}  // namespace stoker::host
