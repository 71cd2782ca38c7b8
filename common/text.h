#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace stoker {

std::string_view trim(std::string_view text);
/// Changes ASCII letters only.
std::string lower_case(std::string_view text);
/// Escapes control characters, so that a user's text cannot forge a log line or steer a terminal.
std::string printable(std::string_view text);
/// The candidate that `word` is most likely a misspelling of, if any is close.
std::optional<std::string> nearest(std::string_view word, std::span<const std::string> candidates);

}  // namespace stoker
