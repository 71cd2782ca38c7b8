#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "common/fd.h"

/// The socket on which `stoker run` hears from the processes of its job. It is an abstract
/// SOCK_SEQPACKET socket with a random name, so nothing is left behind however the run ends, and a
/// process on another host finds nothing there.
///
/// A packet is a word, then perhaps a space and some text, and at most one descriptor:
///
///   From a process    attach          with its `ProgressPage`
///                     facts JSON      more of its `Facts`
///                     recipe KEY      with a file from which a standby for it can be made
///                     claim KEY       it has just started, and wants a standby to take its place
///                     signal NUMBER   it stands in for a standby, and has had this signal
///   To a process      probe NUMBER    say where the training thread is
///                     count           say how many collectives have begun
///                     report FOLDER   write the stacks, and save the flight recorder there
///                     recipe          send one; with `if-worker`, only if it is a loader's worker
///                     offer           with a connection to the standby
///                     promoted        the standby has taken its place
///                     ended STATUS    the standby has exited, or died of the signal -STATUS
///
/// A standby has a connection of its own, on which it gets `claim` with the other end of the offer,
/// answers `ready` or `refused REASON`, and waits for `promoted`. The Python side of all this is in
/// python/stoker/_job/.
namespace stoker::job {

inline constexpr const char* kSocketVariable = "STOKER_RUN_SOCKET";

struct JobPacket {
  std::string word;
  std::string text;
  Fd descriptor;
};

/// Listens without blocking.
Result<Fd> listen_for_job(std::string_view name);
Result<Fd> connect_to_job(std::string_view name);

/// Makes two sockets of the same kind that are connected to each other.
Result<std::pair<Fd, Fd>> make_packet_pair();

/// Sends without waiting, and says whether the packet went.
bool send_packet(int socket, std::string_view words, int descriptor = -1);
/// Returns the next packet, or nothing if none is waiting. `Unavailable` once the peer has hung up.
Result<std::optional<JobPacket>> receive_packet(int socket);

}  // namespace stoker::job
