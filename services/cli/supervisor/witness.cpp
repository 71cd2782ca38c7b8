#include "services/cli/supervisor/witness.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "services/cli/supervisor/process_table.h"
#include "services/contracts/job/job_socket.h"

namespace stoker::cli {
namespace {

/// Kills each process that has the run's id in its environment, and its descendants.
void kill_orphaned_job(const std::string& run_id) {
  const std::string mark = "STOKER_RUN_ID=" + run_id;
  // A process may have forked while the table was read, so this goes on until none is found.
  for (int round = 0, found = 1; found > 0 && round < 50; ++round) {
    found = 0;
    const ProcessTable host = ProcessTable::of_host().below(0, {});
    for (const auto& [pid, _] : host.all) {
      if (read_proc(pid, "environ").find(mark) != std::string::npos) {
        ++found;
        ::kill(pid, SIGKILL);
        for (const auto& [descendant, info] : host.below(pid, {}).all) {
          ::kill(descendant, SIGKILL);
        }
      }
    }
    std::this_thread::sleep_for(20ms);
  }
}

}  // namespace

Result<Witness> Witness::start(Children& children, Place place, const std::string& run_id) {
  STOKER_ASSIGN(auto ends, job::make_packet_pair());
  // Its command line must not have "stoker" in it. Otherwise `pkill -f stoker` would look like a
  // signal to every process, and the job would never get it.
  STOKER_ASSIGN(
      const pid_t pid,
      children.start({.arguments = {"/proc/self/exe", std::string(kWitnessArgument), run_id},
                      .directory = "/",
                      .descriptors = {{STDIN_FILENO, ends.second.get()}},
                      .own_session = place == Place::kOwnSession}));
  Witness witness(pid, std::move(ends.first));
  (void)witness.had(SIGTERM, {});  // Once it answers, no signal but SIGKILL can end it.
  return witness;
}

bool Witness::had(int signal, Instant at) {
  constexpr Duration kSameSending = 100ms;
  const Deadline deadline = Deadline::after(2s);
  // The answer is each signal that it has had since it was last asked, and then 0.
  if (char heard = 0; ::send(socket_.get(), &heard, 1, MSG_NOSIGNAL | MSG_DONTWAIT) == 1) {
    while (wait_readable(socket_.get(), deadline) && ::recv(socket_.get(), &heard, 1, 0) == 1 &&
           heard != 0) {
      heard_at_[heard] = std::chrono::steady_clock::now();
    }
  }
  return heard_at_.contains(signal) && heard_at_[signal] > at - kSameSending;
}

int run_witness(const std::string& run_id) {
  sigset_t all;
  ::sigfillset(&all);
  ::sigprocmask(SIG_BLOCK, &all, nullptr);
  ::prctl(PR_SET_NAME, "signal-witness");
  // `stoker run` kills its witnesses before it ends, so a hang-up means that it was killed.
  for (char byte = 0; ::recv(STDIN_FILENO, &byte, 1, 0) == 1;) {
    do {
      const timespec no_wait{};
      byte = static_cast<char>(std::max(::sigtimedwait(&all, nullptr, &no_wait), 0));
      ::send(STDIN_FILENO, &byte, 1, MSG_NOSIGNAL);
    } while (byte != 0);
  }
  kill_orphaned_job(run_id);
  return 0;
}

}  // namespace stoker::cli
