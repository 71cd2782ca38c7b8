#pragma once

#include <nanobind/nanobind.h>

#include <type_traits>

#include "common/result.h"
#include "services/rpc/await.h"
#include "stoker/stack.h"

namespace stoker::python {

namespace nb = nanobind;

/// Raises the `stoker.Error` subclass that is named for the code. Needs the GIL.
[[noreturn]] void raise(const Error& error);

/// Returns the result's value, or raises its error in Python.
template <class T>
T unwrap(Result<T> result) {  // NOLINT(performance-unnecessary-value-param): it is moved from.
  if (!result) {
    raise(result.error());
  }
  if constexpr (!std::is_void_v<T>) {
    return *std::move(result);
  }
}

/// Runs Python's signal handlers, and says whether one raised. Takes the GIL.
bool signal_raised();

/// Runs a client call that may wait, without the GIL and open to Ctrl-C, and unwraps its result.
template <class Call>
auto blocking(const Call& call) {
  auto result = [&] {
    const nb::gil_scoped_release unlocked;
    const rpc::InterruptScope interruptible(signal_raised);
    return call();
  }();
  if (PyErr_Occurred() != nullptr) {
    throw nb::python_error();
  }
  return unwrap(std::move(result));
}

/// Binds a method that may wait and takes no argument.
template <class Class, class Value>
auto blocking_method(Result<Value> (Class::*method)() const) {
  return [method](const Class& self) { return blocking([&] { return (self.*method)(); }); };
}

/// The default stack, with the daemons that were installed beside this package. Needs the GIL.
Stack default_stack();

// Each of these adds a submodule to `stoker._native`.
void bind_cache(nb::module_& parent);
void bind_checkpoint(nb::module_& parent);
void bind_compile(nb::module_& parent);
void bind_device(nb::module_& parent);
void bind_job(nb::module_& parent);
void bind_model(nb::module_& parent);

// These add to a submodule: `bind_restore` to `checkpoint`, and `bind_tensor` to `device`.
void bind_restore(nb::module_& module);
void bind_tensor(nb::module_& module);

}  // namespace stoker::python
