#pragma once

#include <variant>

#include "services/host/config.h"

namespace stoker::host {

struct CommandLine {
  /// `file` is empty unless one was named.
  ConfigSources config;
  bool check_config = false;
  bool print_config = false;
  bool is_private = false;
};

/// The flags, or the exit status if they asked for help or were wrong, which has been printed.
std::variant<CommandLine, int> parse_command_line(Daemon daemon, const Settings& settings, int argc,
                                                  char** argv);

}  // namespace stoker::host
