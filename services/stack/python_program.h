#pragma once

#include <string>

#include "common/files/file_system.h"

namespace stoker {

/// Returns the Python that should have the stoker package, given the folder of Stoker's programs.
/// That is the `python` in the same folder, as in a virtual environment, or else "python3", for the
/// caller to find on PATH.
std::string python_beside(const Path& programs);

}  // namespace stoker
