#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace stoker::agent {

/// Returns the place of a crash in the user's own source, as in "scale.cpp:12". `frames` are
/// addresses in the shared object `binary`, innermost first. It runs addr2line, which is installed
/// with the compiler, and returns nothing if that is missing or cannot tell.
std::optional<std::string> find_source_line(std::string_view binary,
                                            std::span<const uint64_t> frames);

}  // namespace stoker::agent
