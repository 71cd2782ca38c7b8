#pragma once

#include <string>

#include "common/files/file_system.h"

namespace stoker::compile {

/// `path` without ".", inner ".." and a last slash, judged by its text alone.
std::string lexically_normal(const std::string& path);

/// `path` without "." and inner "..", and still naming the same thing.
std::string normalise(const Path& directory, const std::string& path);

}  // namespace stoker::compile
