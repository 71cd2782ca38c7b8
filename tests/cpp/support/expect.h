#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <stdexcept>
#include <thread>

#include "common/clock.h"
#include "common/result.h"

namespace stoker::testing {

/// The value of a result that the test cannot go on without.
template <class T>
T must(Result<T> result) {  // NOLINT(performance-unnecessary-value-param): it is moved from.
  if (!result) {
    throw std::runtime_error(
        fmt::format("{}: {}", name_of(result.error().code), result.error().message));
  }
  if constexpr (!std::is_void_v<T>) {
    return *std::move(result);
  }
}

/// `EXPECT_TRUE(fails(result, Code::kCorrupt, "part of the message"))`.
template <class T>
::testing::AssertionResult fails(const Result<T>& result, Code code, std::string_view text = "") {
  if (result) {
    return ::testing::AssertionFailure() << "it succeeded";
  }
  const Error& error = result.error();
  return ::testing::AssertionResult(error.code == code &&
                                    error.message.find(text) != std::string::npos)
         << name_of(error.code) << ": " << error.message;
}

/// Whether the condition came to hold in time.
[[nodiscard]] inline bool eventually(const std::function<bool()>& condition, Duration wait = 30s) {
  const Deadline deadline = Deadline::after(wait);
  while (!condition()) {
    if (deadline.expired()) {
      return false;
    }
    std::this_thread::sleep_for(2ms);
  }
  return true;
}

}  // namespace stoker::testing
