#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <vector>

#include "common/text.h"

namespace stoker::compile {

/// Returns the strings as one, with `separator` between them.
inline std::string join(const std::vector<std::string>& words, std::string_view separator) {
  return fmt::to_string(fmt::join(words, separator));
}

/// Adds `more` to the end of `words`. It takes a braced list, which suits command lines.
inline void append(std::vector<std::string>& words, const std::vector<std::string>& more) {
  words.insert(words.end(), more.begin(), more.end());
}

}  // namespace stoker::compile
