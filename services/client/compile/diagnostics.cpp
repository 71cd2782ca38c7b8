#include <algorithm>
#include <array>
#include <charconv>
#include <optional>

#include "services/contracts/compile/string_list.h"
#include "stoker/compiler.h"

namespace stoker {
namespace {

using Severity = Diagnostic::Severity;
constexpr std::size_t kNone = std::string_view::npos;

struct Marker {
  std::string_view text;
  Severity severity;
};

constexpr std::array<Marker, 8> kMarkers{{
    {": error", Severity::kError},
    {": fatal error", Severity::kError},
    {": catastrophic error", Severity::kError},
    {": internal compiler error", Severity::kError},
    {": sorry, unimplemented", Severity::kError},
    {": warning", Severity::kWarning},
    {": note", Severity::kNote},
    {": remark", Severity::kNote},
}};

/// If `text` ends in the separator and a number, removes both and returns the number.
std::optional<std::uint32_t> take_last_number(std::string_view& text, char separator) {
  const std::size_t at = text.rfind(separator);
  if (at == kNone) {
    return std::nullopt;
  }
  std::uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.begin() + at + 1, text.end(), number);
  if (error != std::errc() || end != text.end()) {
    return std::nullopt;
  }
  text = text.substr(0, at);
  return number;
}

/// Parses `file:line:column`, `file:line` or NVRTC's `file(line)`. Anything else is the name of a
/// program, and leaves the diagnostic with no place.
void set_place(Diagnostic& diagnostic, std::string_view place) {
  const bool parenthesised = place.ends_with(')');
  if (parenthesised) {
    place.remove_suffix(1);
  }
  const auto last = take_last_number(place, parenthesised ? '(' : ':');
  if (!last) {
    return;
  }
  const auto first = parenthesised ? std::nullopt : take_last_number(place, ':');
  diagnostic.file = place;
  diagnostic.line = first.value_or(*last);
  diagnostic.column = first ? *last : 0;
}

std::optional<Diagnostic> parse_compiler_line(std::string_view line) {
  for (std::size_t at = line.find(": "); at != kNone; at = line.find(": ", at + 1)) {
    for (const Marker& marker : kMarkers) {
      if (!line.substr(at).starts_with(marker.text)) {
        continue;
      }
      std::string_view rest = line.substr(at + marker.text.size());
      const std::size_t colon = rest.find(": ");
      if (colon == kNone || (colon > 0 && !rest.starts_with(" #"))) {
        continue;
      }
      Diagnostic diagnostic;
      diagnostic.severity = marker.severity;
      set_place(diagnostic, line.substr(0, at));
      if (colon > 0) {
        diagnostic.option = rest.substr(1, colon - 1);
      }
      rest.remove_prefix(colon + 2);
      if (const std::size_t open = rest.rfind(" [-"); open != kNone && rest.ends_with(']')) {
        diagnostic.option = rest.substr(open + 2, rest.size() - open - 3);
        rest = rest.substr(0, open);
      }
      diagnostic.message = rest;
      return diagnostic;
    }
  }
  return std::nullopt;
}

/// The linker does not label its errors as such, so they are recognised by their wording.
std::optional<Diagnostic> parse_linker_line(std::string_view line) {
  for (const std::string_view start :
       {": undefined reference to ", ": multiple definition of ", ": cannot find "}) {
    if (const std::size_t at = line.find(start); at != kNone) {
      Diagnostic diagnostic;
      diagnostic.message = line.substr(at + 2);
      return diagnostic;
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<Diagnostic> parse_diagnostics(std::string_view log) {
  std::vector<Diagnostic> diagnostics;
  // Remove the escape sequences that -fdiagnostics-color adds.
  std::string plain;
  for (std::size_t at = log.find("\x1b["); at != std::string_view::npos; at = log.find("\x1b[")) {
    plain += log.substr(0, at);
    log.remove_prefix(std::min(log.find_first_of("mK", at), log.size() - 1) + 1);
  }
  plain += log;
  for (const std::string_view line : split(plain, '\n')) {
    if (line.starts_with(' ')) {
      // An indented line quotes the source, which could look like a diagnostic.
      continue;
    }
    auto diagnostic = parse_compiler_line(line);
    if (!diagnostic) {
      diagnostic = parse_linker_line(line);
    }
    if (diagnostic) {
      diagnostics.push_back(std::move(*diagnostic));
    }
  }
  return diagnostics;
}

}  // namespace stoker
