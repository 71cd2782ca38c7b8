#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace stoker {

std::string_view trim(std::string_view text);
/// Returns views of the pieces between separators, empty ones included. Empty text has no pieces.
std::vector<std::string_view> split(std::string_view text, char separator);
/// Skips the mark that some editors put at the start of a UTF-8 file.
std::string_view without_byte_order_mark(std::string_view text);
/// Changes ASCII letters only.
std::string lower_case(std::string_view text);
/// Escapes control characters, so that a user's text cannot forge a log line or steer a terminal.
std::string printable(std::string_view text);
/// Returns the candidate that `word` is most likely a misspelling of, if any is close.
std::optional<std::string> nearest(std::string_view word, std::span<const std::string> candidates);

}  // namespace stoker
