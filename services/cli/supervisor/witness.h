#pragma once

#include <map>
#include <string>

#include "common/fd.h"
#include "services/cli/supervisor/children.h"

namespace stoker::cli {

/// The first argument with which the `stoker` program runs as a witness.
inline constexpr std::string_view kWitnessArgument = "--witness";

/// An idle child process that tells how widely a signal was sent, which the kernel does not. A
/// signal that a witness in this process group got too was sent to the group. One that a witness in
/// a session of its own got too was sent to every process, as systemd and Slurm do.
///
/// If this process is killed, a witness kills the processes of the job that it leaves behind.
class Witness {
 public:
  enum class Place : std::uint8_t { kThisGroup, kOwnSession };

  static Result<Witness> start(Children& children, Place place, const std::string& run_id);

  pid_t pid() const { return pid_; }
  /// Whether it has had the signal too, at about the time `at`.
  bool had(int signal, Instant at);

 private:
  Witness(pid_t pid, Fd socket) : pid_(pid), socket_(std::move(socket)) {}

  pid_t pid_;
  Fd socket_;
  std::map<int, Instant> heard_at_;
};

/// The whole life of a witness. Its standard input is its connection to `stoker run`.
int run_witness(const std::string& run_id);

}  // namespace stoker::cli
