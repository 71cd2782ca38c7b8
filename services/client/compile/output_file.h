#pragma once

#include <string_view>

#include "common/files/file_system.h"
#include "common/result.h"

namespace stoker::compile {

/// Writes what a compiler would have. A regular file is replaced in one step, so that a process
/// that has the old one mapped is unharmed; a device or a pipe is written to.
Status write_output(const Path& path, std::string_view bytes, bool executable);

}  // namespace stoker::compile
