#pragma once

#include <nanobind/nanobind.h>

namespace stoker::python {

/// Adds `fail_at_exit`.
void bind_exit_status(nanobind::module_& module);

}  // namespace stoker::python
