#pragma once

#include <filesystem>

namespace stoker {

/// Which daemons a client talks to. The defaults suit nearly everyone.
struct Stack {
  /// The folder of a private stack. If this is empty, it is $STOKER_HOME, else
  /// $XDG_STATE_HOME/stoker, else ~/.local/state/stoker.
  std::filesystem::path home{};
  /// Whether to start a daemon that is not running. STOKER_AUTOSTART=0 also turns this off.
  bool autostart = true;
  /// The folder that holds the daemons' programs. If this is empty, they are looked for beside this
  /// program and then on PATH.
  std::filesystem::path programs{};
};

}  // namespace stoker
