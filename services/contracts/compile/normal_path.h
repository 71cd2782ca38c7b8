#pragma once

#include <string>

#include "common/files/file_system.h"

namespace stoker::compile {

/// Returns `path` without ".", inner ".." or a trailing slash. It looks only at the text, so the
/// result may name another file if the path climbs out of a symbolic link.
std::string lexically_normal(const std::string& path);

/// Like `lexically_normal`, but the result always names the same file: where the text would
/// mislead, links are resolved. A relative path starts at `directory`.
std::string normalise(const Path& directory, const std::string& path);

}  // namespace stoker::compile
