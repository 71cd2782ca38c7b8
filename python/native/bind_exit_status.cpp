#include "python/native/bind_exit_status.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace stoker::python {
namespace {

/// This runs after Python has ended, and is the only kind of exit handler that sees the status.
void fail_unless_failed(int status, void* /*unused*/) {
  if (static_cast<unsigned char>(status) == 0) {
    (void)std::fflush(nullptr);
    ::_exit(EXIT_FAILURE);
  }
}

}  // namespace

void bind_exit_status(nanobind::module_& module) {
  module.def("fail_at_exit", [] { (void)::on_exit(fail_unless_failed, nullptr); });
}

}  // namespace stoker::python
