#include "services/client/job/progress.h"

#include <pthread.h>
#include <sched.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <mutex>

#include "common/process/subprocess.h"
#include "common/shared_memory.h"
#include "services/contracts/job/job_socket.h"

namespace stoker::job {
namespace {

std::int64_t time_now() { return page_time(std::chrono::steady_clock::now()); }

/// This process's link to `stoker run`. It is never destroyed, since any thread may use it at exit.
struct Attachment {
  Fd socket;
  SharedMemory memory;
  ProgressPage* page = nullptr;  ///< Null outside `stoker run`.

  std::mutex mutex;  ///< Guards the rest.
  /// The last step whose number the job gave, and how many steps had been counted by then.
  std::optional<std::int64_t> numbered;
  std::int64_t counted_when_numbered = 0;
  /// Whether the job's numbers seem to grow by one with each step of the optimizer.
  bool follows_optimizer = true;
  std::int64_t counted_at = 0;  ///< When the last step was counted.
  bool has_optimizer = false;
  bool has_loop = false;

  void beat() const {
    const std::int64_t now = time_now();
    if (page->first_beat_at == 0) {
      for (ProgressPage::PhaseTimes& phase : page->phases) {
        phase.spent_before_first_beat = phase.spent.load();
      }
      page->first_beat_at = now;
    }
    page->last_beat_at = now;
  }

  void count_step() {
    beat();
    const std::int64_t step = page->last_beat_at - std::exchange(counted_at, page->last_beat_at);
    if (const std::int64_t steps = ++page->steps; steps > 1) {
      page->shortest_step = steps == 2 ? step : std::min<std::int64_t>(page->shortest_step, step);
    }
    page->training_thread = ::gettid();
  }

  void reach(std::int64_t step) const {
    page->last_step = step;
    page->last_step_at = time_now();
  }

  void number(std::int64_t step) {
    numbered = step;
    counted_when_numbered = page->steps;
  }
};

std::atomic<Attachment*> own_attachment = nullptr;
/// After a fork this is the parent's page, until the child has one of its own.
std::atomic<ProgressPage*> nearest_page = nullptr;

void note_program_counter(int /*signal*/, siginfo_t* /*info*/, void* context) {
  constexpr std::uintptr_t kLengthOfYield = 32;
  const auto address =
      static_cast<std::uintptr_t>(static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_RIP]);
  ProgressPage& page = *nearest_page;
  page.sampled_in_yield =
      address - reinterpret_cast<std::uintptr_t>(&::sched_yield) < kLengthOfYield;
  page.sampled_address = address;
}

void answer_samples() {
  const int signal = SIGRTMIN + kSampleSignalOffset;
  struct sigaction action{};
  if (::sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_DFL) {
    action.sa_sigaction = note_program_counter;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    ::sigaction(signal, &action, nullptr);
  }
}

Status connect_attachment(Attachment& attachment, const std::string& name) {
  STOKER_ASSIGN(Fd socket, connect_to_job(name));
  STOKER_ASSIGN(attachment.memory, SharedMemory::create("stoker-progress", {sizeof(ProgressPage)}));
  auto* const page = new (attachment.memory.data()) ProgressPage;
  if (!send_packet(socket.get(), "attach", attachment.memory.descriptor())) {
    return fail_errno("cannot attach");
  }
  attachment.memory.close_descriptor();
  attachment.socket = std::move(socket);
  nearest_page = attachment.page = page;
  answer_samples();
  return {};
}

/// Returns this process's attachment, or null if it is not under `stoker run`.
Attachment* attachment() {
  // No lock is taken, as a fork could leave it held. A thread that loses the race is not counted.
  static std::atomic<bool> has_tried = false;
  [[maybe_unused]] static const int forgets_at_fork = ::pthread_atfork(nullptr, nullptr, [] {
    own_attachment = nullptr;
    has_tried = false;
  });
  if (own_attachment == nullptr && !has_tried) {
    // A standby has the variable only once it is promoted, so its absence is not remembered.
    if (const auto name = environment_variable(kSocketVariable);
        name && !has_tried.exchange(true)) {
      if (auto made = std::make_unique<Attachment>(); connect_attachment(*made, *name)) {
        own_attachment = made.release();
      }
    }
  }
  return own_attachment;
}

template <class Change>
void with_attachment(const Change& change) {
  if (Attachment* const own = attachment()) {
    const std::scoped_lock lock(own->mutex);
    change(*own, *own->page);
  }
}

thread_local int phase_depth = 0;
thread_local ProgressPage::PhaseTimes* timed_phase = nullptr;

}  // namespace

int attach() {
  const Attachment* const own = attachment();
  return own != nullptr ? own->socket.get() : -1;
}

void note_heartbeat() {
  if (ProgressPage* const parents = nearest_page; parents != nullptr && own_attachment == nullptr) {
    parents->last_beat_at = time_now();
  } else if (const Attachment* const own = attachment()) {
    own->beat();
  }
}

void note_optimizer_step() {
  with_attachment([](Attachment& own, ProgressPage& page) {
    own.has_optimizer = true;
    if (own.has_loop) {
      own.beat();
      return;
    }
    own.count_step();
    if (own.follows_optimizer) {
      own.reach(own.numbered.value_or(0) + page.steps - own.counted_when_numbered);
    }
  });
}

void note_optimizer_resumed(std::int64_t steps) {
  with_attachment([&](Attachment& own, ProgressPage& page) {
    if (!page.knows_start && !own.numbered) {
      page.resumed_from = steps;
      page.knows_start = true;
      own.number(steps);
    }
  });
}

void note_loop_step(std::int64_t step) {
  with_attachment([&](Attachment& own, ProgressPage& page) {
    // The optimizer has counted the loop's first step already, and perhaps more than once.
    if (!std::exchange(own.has_loop, true)) {
      page.steps = 0;
    }
    own.count_step();
    own.reach(step);
  });
}

void note_restored(std::optional<std::int64_t> step) {
  with_attachment([&](Attachment& own, ProgressPage& page) {
    // A later restore, as of the best step for a final evaluation, is not where the run began.
    if (page.steps == 0) {
      page.resumed_from = step.value_or(kNoStep);
      page.knows_start = true;
      own.number(step.value_or(-1));
    }
  });
}

void note_saved(std::int64_t step) {
  with_attachment([&](Attachment& own, ProgressPage& page) {
    const bool is_first = page.last_saved.exchange(step) == kNoStep;
    if (own.has_loop) {
      return;
    }
    // Saves are the only steps of a job with no optimizer. Its first may come before any work.
    if (!own.has_optimizer && (!is_first || step > 0)) {
      own.count_step();
    }
    if (page.steps > 0) {
      // The job may count from 0 or from 1, so its first number can be off by one.
      const std::int64_t counted = page.steps - own.counted_when_numbered;
      own.follows_optimizer =
          std::abs(step - own.numbered.value_or(0) - counted) <= (is_first ? 1 : 0);
      own.reach(step);
    }
    own.number(step);
  });
}

void note_python_runs() {
  if (const Attachment* const own = own_attachment) {
    ++own->page->python_runs;
  }
}

void begin_phase(Phase phase) {
  const Attachment* const own = phase_depth++ == 0 ? attachment() : nullptr;
  if (own == nullptr) {
    return;
  }
  // A backward pass is compiled on autograd's thread, while the training thread waits for it.
  const std::int64_t trainer = own->page->training_thread;
  if (phase == Phase::kCompiling || ::gettid() == (trainer != 0 ? trainer : ::getpid())) {
    timed_phase = &own->page->phases[static_cast<std::size_t>(phase)];
    timed_phase->began_at = time_now();
  }
}

void end_phase() {
  phase_depth = std::max(phase_depth - 1, 0);
  if (phase_depth == 0 && timed_phase != nullptr) {
    if (const std::int64_t began = timed_phase->began_at.exchange(0); began != 0) {
      timed_phase->spent += time_now() - began;
    }
    timed_phase = nullptr;
  }
}

}  // namespace stoker::job
