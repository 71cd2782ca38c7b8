#pragma once

#include <optional>

#include "python/native/binding.h"

namespace stoker::python {

/// Lets a client call that runs without the GIL call back into Python, for the length of that call.
class Callbacks {
 public:
  /// Calls `python` with the GIL. A `stoker.Error` that it raises becomes the error of that name,
  /// and any other exception becomes `Cancelled`.
  template <class Python>
  auto call(const Python& python) -> Result<decltype(python())> {
    const nb::gil_scoped_acquire locked;
    try {
      if constexpr (std::is_void_v<decltype(python())>) {
        python();
        return {};
      } else {
        return python();
      }
    } catch (nb::python_error& raised) {
      return keep(std::move(raised));
    }
  }

  /// Runs a client call as `blocking` does. If the client passes on a callback's error unchanged,
  /// the callback's own exception is raised, with its cause and its traceback.
  template <class Call>
  auto run(const Call& client_call) {
    std::optional<decltype(client_call())> result;
    blocking([&] {
      result = client_call();
      return Status();
    });
    if (!*result && raised_ &&
        (error_.code == Code::kCancelled || result->error().message == error_.message)) {
      throw *std::move(raised_);
    }
    return unwrap(*std::move(result));
  }

 private:
  Error keep(nb::python_error raised) {
    error_ = {Code::kCancelled, "interrupted"};
    const nb::module_ errors = nb::module_::import_("stoker._errors");
    // The last match wins, because the class `Outage` derives from `Overloaded` and has the higher
    // code.
    for (auto number = uint16_t{1}; number <= static_cast<uint16_t>(kLastCode); ++number) {
      const auto code = static_cast<Code>(number);
      if (raised.matches(errors.attr(std::string(name_of(code)).c_str()))) {
        const nb::object message = nb::str(raised.value()).attr("encode")("utf-8", "replace");
        error_ = {code, nb::cast<nb::bytes>(message).c_str()};
      }
    }
    raised_.emplace(std::move(raised));
    return error_;
  }

  std::optional<nb::python_error> raised_;
  Error error_;
};

}  // namespace stoker::python
