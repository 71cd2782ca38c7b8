#include <atomic>

#include "python/native/binding.h"
#include "services/client/job/progress.h"

namespace stoker::python {
namespace {

/// Has the main thread note that it runs, the next time that it executes any Python.
void watch_for_python() {
  static std::atomic<bool> is_pending = false;
  const auto note = [](void*) {
    is_pending = false;
    job::note_python_runs();
    return 0;
  };
  if (!is_pending.exchange(true) && Py_AddPendingCall(note, nullptr) != 0) {
    is_pending = false;
  }
}

}  // namespace

void bind_job(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("job");
  module.attr("STACK_SIGNAL_OFFSET") = job::kStackSignalOffset;
  module.def("attach", job::attach)
      .def("note_heartbeat", job::note_heartbeat)
      .def("note_optimizer_step", job::note_optimizer_step)
      .def("note_optimizer_resumed", job::note_optimizer_resumed)
      .def("note_loop_step", job::note_loop_step)
      .def("begin_restoring", [] { job::begin_phase(job::Phase::kRestoring); })
      .def("begin_compiling", [] { job::begin_phase(job::Phase::kCompiling); })
      .def("begin_saving", [] { job::begin_phase(job::Phase::kSaving); })
      .def("end_phase", job::end_phase)
      .def("watch_for_python", watch_for_python);
}

}  // namespace stoker::python
