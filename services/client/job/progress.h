#pragma once

#include <cstdint>
#include <optional>

#include "services/contracts/job/progress_page.h"

/// Tells `stoker run` how this process is getting on. Outside `stoker run` these calls do nothing.
/// None of them fails or waits, and all are thread-safe.
///
/// The first call attaches the process. A forked child attaches by itself once it takes a step, a
/// save or a restore, and until then its heartbeats count as its parent's.
namespace stoker::job {

/// Attaches this process, and returns its connection to `stoker run`, or -1 if it has none.
int attach();

void note_heartbeat();
/// Counts a step of the job's optimizer.
void note_optimizer_step();
/// Notes how many steps the optimizer had taken before this process began. A restore knows better.
void note_optimizer_resumed(std::int64_t steps);
/// Notes a step that the job's loop has finished. Only the loop numbers the steps from then on.
void note_loop_step(std::int64_t step);
void note_restored(std::optional<std::int64_t> step);
void note_saved(std::int64_t step);
/// Notes that Python's main thread is running.
void note_python_runs();

/// Marks the time that the training thread spends in a phase. Other threads' time is not counted,
/// and where phases nest only the outermost is.
void begin_phase(Phase phase);
void end_phase();

class InPhase {
 public:
  explicit InPhase(Phase phase) { begin_phase(phase); }
  InPhase(const InPhase&) = delete;
  InPhase& operator=(const InPhase&) = delete;
  ~InPhase() { end_phase(); }
};

}  // namespace stoker::job
