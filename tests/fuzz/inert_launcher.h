#pragma once

#include "common/process/subprocess.h"

namespace stoker::fuzz {

/// Starts nothing, whatever it is asked. An executor only waits to be killed. Any other program is
/// a GCC that is all of its own tools, and compiles anything unless it is given -fail.
Launcher& inert_launcher();

}  // namespace stoker::fuzz
