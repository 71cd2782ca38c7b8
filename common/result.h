#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <string_view>
#include <utility>

#include "stoker/result.h"

namespace stoker {

inline constexpr Code kLastCode = Code::kOutage;

namespace detail {
// Being cold, this has the compiler keep every error path small and out of the way.
[[gnu::cold]] Error format_error(Code code, fmt::string_view format, fmt::format_args args);
}  // namespace detail

template <class... Args>
Error fail(Code code, fmt::format_string<Args...> format, Args&&... args) {
  return detail::format_error(code, format, fmt::make_format_args(std::forward<Args>(args)...));
}

/// "<what>: <the system's text>", with the code that fits the error number.
[[gnu::cold]] Error system_error(int number, std::string_view what);

/// `system_error` for the current `errno`.
template <class... Args>
Error fail_errno(fmt::format_string<Args...> format, Args&&... args) {
  const int number = errno;
  return system_error(number, fmt::format(format, std::forward<Args>(args)...));
}

/// The same error with "<context>: " in front.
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
