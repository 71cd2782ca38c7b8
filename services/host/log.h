#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

/// A daemon's log, on standard error. Thread-safe. Control characters are escaped, so an entry is
/// always one line.
namespace stoker::log {

enum class Level : std::uint8_t { kDebug, kInfo, kWarning, kError };

/// Sets up the log, with `program` in each entry. Call it once, before anything is logged.
void start(const std::string& program);
/// Says that standard output and standard error go to the file at `path`, which is then rotated
/// whenever it has grown too large.
void rotate_as(const std::filesystem::path& path);
/// Drops entries below a level: "debug", "info", "warning" or "error".
void set_level(const std::string& name);
void write(Level level, fmt::string_view format, fmt::format_args args);

template <class... Args>
void debug(fmt::format_string<const Args&...> format, const Args&... args) {
  write(Level::kDebug, format, fmt::make_format_args(args...));
}
template <class... Args>
void info(fmt::format_string<const Args&...> format, const Args&... args) {
  write(Level::kInfo, format, fmt::make_format_args(args...));
}
template <class... Args>
void warning(fmt::format_string<const Args&...> format, const Args&... args) {
  write(Level::kWarning, format, fmt::make_format_args(args...));
}
template <class... Args>
void error(fmt::format_string<const Args&...> format, const Args&... args) {
  write(Level::kError, format, fmt::make_format_args(args...));
}

}  // namespace stoker::log
