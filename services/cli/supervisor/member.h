#pragma once

#include <list>
#include <optional>
#include <string>

#include "common/process/subprocess.h"
#include "common/shared_memory.h"
#include "services/contracts/job/progress_page.h"

namespace stoker::cli {

/// What a Python process has said of itself. python/stoker/_job/ sends these by name.
struct Facts {
  /// Its rank in the job, and the job's size, from its process group or its launcher's variables.
  int rank = -1;
  int world_size = 1;
  bool in_group = false;
  /// Where the job's c10d store is, if that is a TCPStore, and a prefix for this set of ranks.
  std::string store_host;
  int store_port = 0;
  std::string store_prefix;
  bool under_torchrun = false;
  bool under_spawn = false;  ///< That is `torch.multiprocessing.spawn`.
  pid_t parent = 0;
  /// Whether torchrun will restart the ranks by itself.
  bool launcher_restarts = false;

  std::string executable;
  bool from_standby = false;
  /// Whether it is a `DataLoader`'s worker. It says so only when it is asked for a recipe.
  bool is_loader_worker = false;
  /// Whether it is a promoted standby that has found, too late, that it should not have been used.
  bool needs_cold_start = false;
  /// A summary of the weights and their gradients before its first step.
  std::string starting_weights;
  /// Whether SIGTERM's only handler is that of `Checkpointer.steps`, and whether that has ended the
  /// loop for a signal.
  bool only_loop_handles_sigterm = false;
  bool was_preempted = false;

  /// The last probe that it answered, and where the training thread was then. The places are those
  /// of python/stoker/_job/whereabouts.py.
  int probe = 0;
  std::string place;

  /// Its descriptor of the file to which Python writes stacks, and the training thread's id there.
  int stack_file = -1;
  std::uint64_t python_thread = 0;
  /// How many collectives its default group had begun at the last `count`, if it answered.
  std::int64_t collectives = -1;
  /// These answer a `report`.
  bool wrote_stacks = false;
  bool finished_report = false;

  /// Its uncaught exception, when that was raised, and whether it tells only of a lost peer.
  std::string exception;
  std::int64_t exception_at = 0;
  bool lost_peer = false;
  /// Whether Python has begun to shut down in an orderly way.
  bool is_exiting = false;
};

/// A process of the job that has attached to `stoker run`: a rank, its launcher, or any other that
/// has imported torch or used Stoker.
struct Member {
  pid_t pid = 0;
  Instant attached_at;
  /// These two are closed once it has ended.
  Fd socket;
  Fd exit;
  SharedMemory memory;
  Facts facts;
  int probes_sent = 0;
  bool was_asked_for_recipe = false;

  std::optional<Instant> ended_at;
  /// It may stay unknown, as the process's own parent can reap it first.
  std::optional<ExitStatus> status;
  bool was_killed_by_us = false;

  job::ProgressPage& page() const { return *reinterpret_cast<job::ProgressPage*>(memory.data()); }
  bool is_alive() const { return !ended_at; }
  bool has_beaten() const { return page().first_beat_at != 0; }
  /// Whether it is known to train, or to work with those that do.
  bool is_rank() const { return facts.in_group || page().steps > 0 || page().knows_start; }
  int rank() const { return std::max(facts.rank, 0); }
  pid_t training_thread() const {
    return page().training_thread != 0 ? static_cast<pid_t>(page().training_thread) : pid;
  }
  /// Where its training thread is, or "unknown" if it has not answered the last probe.
  std::string_view place() const {
    return facts.probe == probes_sent ? std::string_view(facts.place) : "unknown";
  }

  /// Takes in the text of a `facts` packet. What does not parse is dropped.
  void learn(const std::string& text);
  /// Notes that it has ended, and how, if the kernel still tells.
  void note_end();
};

/// In order of attaching.
using Members = std::list<Member>;

}  // namespace stoker::cli
