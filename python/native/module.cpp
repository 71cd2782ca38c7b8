#include <nanobind/stl/string.h>

#include "common/version.h"
#include "python/native/text.h"
#include "services/object_store/key_lookup.h"

namespace stoker::python {

void raise(const Error& error) {
  const nb::object type =
      nb::module_::import_("stoker._errors").attr(std::string(name_of(error.code)).c_str());
  PyErr_SetObject(type.ptr(), text_from(error.message).ptr());
  throw nb::python_error();
}

bool signal_raised() {
  const nb::gil_scoped_acquire locked;
  return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
}

Stack default_stack() {
  const auto programs = nb::bytes(nb::module_::import_("stoker._programs").attr("directory")());
  return {.programs = programs.c_str()};
}

}  // namespace stoker::python

NB_MODULE(_native, module) {
  using namespace stoker::python;
  // Clients that live until the interpreter exits are not leaks.
  nb::set_leak_warnings(false);
  module.attr("__version__") = std::string(stoker::kVersion);
  if (const nb::object python = nb::module_::import_("sys").attr("executable"); nb::bool_(python)) {
    stoker::s3::use_python(to_path(python));
  }

  bind_cache(module);
  bind_checkpoint(module);
  bind_compile(module);
  bind_device(module);
  bind_job(module);
  bind_model(module);
}
