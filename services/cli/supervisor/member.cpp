#include "services/cli/supervisor/member.h"

#include <sys/ioctl.h>

#include <array>

#include "common/json.h"
#include "services/cli/supervisor/process_table.h"

namespace stoker::cli {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Facts, rank, world_size, in_group, store_host, store_port,
                                   store_prefix, under_torchrun, under_spawn, parent,
                                   launcher_restarts, executable, from_standby, is_loader_worker,
                                   needs_cold_start, starting_weights, only_loop_handles_sigterm,
                                   was_preempted, probe, place, stack_file, python_thread,
                                   wrote_stacks, collectives, finished_report, exception,
                                   exception_at, lost_peer, is_exiting)

namespace {

/// Asks for the status of a process that has been reaped, which Linux keeps from 6.15 on.
std::optional<ExitStatus> status_after_reaping(int pidfd) {
  // This is `struct pidfd_info`, which older systems' headers lack.
  struct {
    std::uint64_t mask;
    std::array<std::uint32_t, 13> unused;
    std::int32_t wait_status;
  } info{};
  constexpr std::uint64_t kExitInfo = 1U << 3U;
  info.mask = kExitInfo;
  if (::ioctl(pidfd, _IOWR(0xFF, 11, info), &info) != 0 || (info.mask & kExitInfo) == 0) {
    return std::nullopt;
  }
  return exit_status_of(info.wait_status);
}

}  // namespace

void Member::learn(const std::string& text) {
  try {
    nlohmann::json known = facts;
    known.update(nlohmann::json::parse(text));
    facts = known.get<Facts>();
  } catch (const nlohmann::json::exception&) {
    return;  // The process may have another release of Stoker.
  }
}

void Member::note_end() {
  ended_at = std::chrono::steady_clock::now();
  const std::optional<ProcessInfo> corpse = read_process(pid);
  status = corpse && corpse->is_dead() ? exit_status_of(corpse->wait_status)
                                       : status_after_reaping(exit.get());
  socket.reset();
  exit.reset();
}

}  // namespace stoker::cli
