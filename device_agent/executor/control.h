#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include "common/fd.h"
#include "services/contracts/device/launch_queue.h"
#include "stoker/backend.h"

/// The protocol of the control socket between the supervisor and an executor. Each packet is one
/// struct. The supervisor sends `ControlMessage`s, and the executor sends only `CrashReport`s as
/// it dies. Launches do not come this way, but through the launch queue.
namespace stoker::agent {

/// The descriptor number at which an executor finds its end of the socket.
inline constexpr int kControlDescriptor = 3;
/// The executor's first argument. An executor with another version refuses to start, since it would
/// misread these structs.
inline constexpr uint32_t kControlVersion = 2;
/// The extra last argument that makes `stoker-executor` run as a `ForkServer`.
inline constexpr const char* kAsForkServer = "fork-server";

/// A change to what an executor holds. It gets no reply.
struct ControlMessage {
  enum class Kind : uint32_t {
    /// Always the first message. It carries the descriptor of the launch queue.
    kBind,
    /// Starts a thread that runs the commands of ring `id`.
    kStartStream,
    /// Maps segment `id`, whose descriptor it carries.
    kAddSegment,
    kDropSegment,
    /// Adds kernel `id`, and carries the descriptor of its binary.
    kAddKernel,
    /// Adds model `id`, whose files are in the folder that `entry` names.
    kAddModel,
    /// Unloads the kernel or model `id`.
    kDropKernel,
  };

  Kind kind = Kind::kBind;
  uint32_t read_only = 0;
  uint64_t id = 0;
  /// The size of the segment, or of the kernel's binary.
  uint64_t bytes = 0;
  /// If `guarded` is set, as in debug mode, these two locate the segment's only buffer, in bytes.
  /// The executor then checks that no launch writes beside it.
  uint64_t guarded_offset = 0;
  uint64_t guarded_bytes = 0;
  uint32_t guarded = 0;
  uint32_t parameter_count = 0;
  std::array<StokerParameter, kMaxParameters> parameters{};
  /// The kernel's symbol or the model's folder, ended by a zero byte.
  std::array<char, 1024> entry{};
};

/// Why an executor is about to exit. A kernel can forge one, but that misleads only its own client.
/// The supervisor must bound every field before using it.
struct CrashReport {
  enum class Kind : uint32_t {
    /// A fatal signal arrived. `number` is the signal, and `address` is the faulting address if
    /// `has_address` is set.
    kSignal,
    /// A call failed. `number` is the error's `Code`, and `message` is its text.
    kError,
    /// A launch wrote past the end of the argument whose index is `number`.
    kOverrun,
    /// A launch wrote before the start of the argument whose index is `number`.
    kUnderrun,
  };

  Kind kind = Kind::kError;
  /// The stream whose thread failed, or `kMaxStreams` if that is not known.
  uint32_t stream = kMaxStreams;
  uint32_t number = 0;
  uint32_t has_address = 0;
  uint64_t address = 0;
  std::array<char, 512> message{};
  /// If a signal came while a kernel's code was on the stack, this is the inode of its binary's
  /// memfd. `frames` then has that code's addresses in the binary, innermost first, and then zeros.
  uint64_t binary = 0;
  std::array<uint64_t, 8> frames{};
};

struct ControlSockets {
  Fd supervisor;
  Fd executor;
};

Result<ControlSockets> make_control_sockets();
/// Sends a message along with a copy of `descriptor`, or with none if that is -1. It never blocks,
/// and returns false if the socket is full or closed.
bool send_message(int socket, const ControlMessage& message, int descriptor);
/// Blocks for the next message and its descriptor, which may be empty. Returns nothing once the
/// supervisor has closed the socket.
std::optional<std::pair<ControlMessage, Fd>> receive_message(int socket);

}  // namespace stoker::agent
