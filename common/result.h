#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <string_view>
#include <utility>

#include "stoker/result.h"

namespace stoker {

/// A higher number on the wire is from a later release, and is reported as `Internal`.
inline constexpr Code kLastCode = Code::kOutage;

namespace detail {
// Marking this cold has the compiler keep every error path small, which shortens the build.
[[gnu::cold]] Error format_error(Code code, fmt::string_view format, fmt::format_args args);
}  // namespace detail

/// Makes an error with a formatted message: `return fail(Code::kNotFound, "there is no {}", name);`
template <class... Args>
Error fail(Code code, fmt::format_string<Args...> format, Args&&... args) {
  return detail::format_error(code, format, fmt::make_format_args(std::forward<Args>(args)...));
}

/// Makes the error "<what>: <the system's text>", with the code that fits the error number.
[[gnu::cold]] Error system_error(int number, std::string_view what);

/// Makes a `system_error` from the current `errno`, so call it straight after the call that failed.
template <class... Args>
Error fail_errno(fmt::format_string<Args...> format, Args&&... args) {
  const int number = errno;
  return system_error(number, fmt::format(format, std::forward<Args>(args)...));
}

/// Returns the same error with "<context>: " in front of its message.
[[gnu::cold]] Error within(std::string_view context, const Error& error);

}  // namespace stoker

/// Returns from the enclosing function if the result is an error.
#define STOKER_TRY(...)                                     \
  do {                                                      \
    if (const auto& tried_ = (__VA_ARGS__); !tried_.ok()) { \
      return tried_.error();                                \
    }                                                       \
  } while (false)

/// `STOKER_ASSIGN(auto file, open(path));` takes the value, or returns the error.
#define STOKER_ASSIGN(target, ...) \
  STOKER_ASSIGN_AS(STOKER_JOIN(assigned_, __LINE__), target, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): `name` and `target` are declarations.
#define STOKER_ASSIGN_AS(name, target, ...) \
  auto name = (__VA_ARGS__);                \
  if (!name.ok()) {                         \
    return name.error();                    \
  }                                         \
  target = *std::move(name)
// NOLINTEND(bugprone-macro-parentheses)
#define STOKER_JOIN(a, b) STOKER_JOIN_EXPANDED(a, b)
#define STOKER_JOIN_EXPANDED(a, b) a##b
