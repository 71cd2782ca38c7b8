#pragma once

#include <string_view>

#include "common/files/file_system.h"
#include "common/result.h"

namespace stoker::compile {

/// Writes a build's output where a compiler would have. A regular file is replaced atomically, so a
/// process that has the old one mapped is unharmed. A device or a pipe is written in place. Nothing
/// is synced.
Status write_output(const Path& path, std::string_view bytes, bool executable);

}  // namespace stoker::compile
