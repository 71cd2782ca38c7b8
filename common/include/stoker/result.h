#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>

namespace stoker {

/// What went wrong, classed by what the caller should do next. The numbers cross the wire and the
/// names are Python's exception classes, so the list only grows.
enum class Code : std::uint16_t {
  kInternal = 1,          ///< A bug in Stoker.
  kInvalidArgument = 2,   ///< The same call will fail again.
  kNotFound = 3,          ///< What was named does not exist.
  kAlreadyExists = 4,     ///< What was named exists, or someone else holds it.
  kPermissionDenied = 5,  ///< This user may not.
  kUnsupported = 6,       ///< Valid, but not for this version or machine.
  kOverloaded = 7,        ///< A queue or budget is full; the call may work later.
  kOutOfMemory = 8,       ///< Memory or a memory quota ran out.
  kTimeout = 9,           ///< No answer in time; the work may still happen.
  kUnavailable = 10,      ///< The daemon is not there, or died during the call.
  kCancelled = 11,        ///< The caller gave up.
  kCorrupt = 12,          ///< Stored bytes failed their check.
  kStorageError = 13,     ///< The file system failed, or is full.
  kCompileError = 14,     ///< The compiler rejected the source.
  kKernelFault = 15,      ///< A kernel crashed; the device is fine.
  kDeviceLost = 16,       ///< The device is broken.
  kOutage = 17,           ///< An object store is away; the same call may work later.
};

/// "InvalidArgument" for `kInvalidArgument`, and so on.
std::string_view name_of(Code code);

struct Error {
  Code code = Code::kInternal;
  /// The text for a person: what happened, to what, and what to do.
  std::string message;
};

namespace detail {
[[noreturn, gnu::cold, gnu::noinline]] inline void throw_unchecked(const Error& error) {
  throw std::runtime_error("stoker: " + error.message);
}
}  // namespace detail

/// A value or the reason why there is none. Reading the side that is absent throws: for the value,
/// a `std::runtime_error` with the error's message.
template <class T>
class [[nodiscard]] Result {
 public:
  template <class U = T>
    requires(std::is_convertible_v<U, T> && !std::is_same_v<std::remove_cvref_t<U>, Error> &&
             !std::is_same_v<std::remove_cvref_t<U>, Result>)
  Result(U&& value) : state_(std::in_place_index<0>, std::forward<U>(value)) {}
  // Errors are rare, so the code that passes one on is kept out of each caller.
  [[gnu::cold, gnu::noinline]] Result(const Error& error) : state_(std::in_place_index<1>, error) {}
  [[gnu::cold, gnu::noinline]] Result(Error&& error)
      : state_(std::in_place_index<1>, std::move(error)) {}

  bool ok() const { return state_.index() == 0; }
  explicit operator bool() const { return ok(); }
  const Error& error() const { return std::get<1>(state_); }

  T& operator*() & { return value_in(state_); }
  const T& operator*() const& { return value_in(state_); }
  T&& operator*() && { return std::move(value_in(state_)); }
  T* operator->() { return &value_in(state_); }
  const T* operator->() const { return &value_in(state_); }

 private:
  template <class State>
  static auto& value_in(State& state) {
    if (state.index() != 0) {
      detail::throw_unchecked(std::get<1>(state));
    }
    return std::get<0>(state);
  }

  std::variant<T, Error> state_;
};

template <>
class [[nodiscard]] Result<void> {
 public:
  Result() = default;
  [[gnu::cold, gnu::noinline]] Result(const Error& error) : error_(error) {}
  [[gnu::cold, gnu::noinline]] Result(Error&& error) : error_(std::move(error)) {}

  bool ok() const { return !error_.has_value(); }
  explicit operator bool() const { return ok(); }
  const Error& error() const { return error_.value(); }

 private:
  std::optional<Error> error_;
};

/// Success (`return {};`) or an error.
using Status = Result<void>;

}  // namespace stoker
