#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include "common/fd.h"
#include "services/contracts/device/launch_queue.h"
#include "stoker/backend.h"

/// What the supervisor and an executor say to each other, one struct to a packet.
namespace stoker::agent {

/// The executor's end of the socket.
inline constexpr int kControlDescriptor = 3;
/// Passed on the command line, so that an executor of another release refuses to start.
inline constexpr uint32_t kControlVersion = 1;
/// The last argument of an executor that is to be an `ExecutorTemplate`.
inline constexpr const char* kAsTemplate = "template";

struct Order {
  enum class Kind : uint32_t {
    kBind,  ///< Comes first, with the launch queue.
    kStartStream,
    kAddSegment,  ///< With its descriptor.
    kDropSegment,
    kAddKernel,   ///< With the descriptor of its binary.
    kAddModel,    ///< `entry` is its folder.
    kDropKernel,  ///< Or a model.
  };

  Kind kind = Kind::kBind;
  uint32_t read_only = 0;
  uint64_t id = 0;
  uint64_t bytes = 0;
  /// In debug mode, the one buffer in the segment. Launches must not write beside it.
  uint64_t guarded_offset = 0;
  uint64_t guarded_bytes = 0;
  uint32_t guarded = 0;
  uint32_t parameter_count = 0;
  std::array<StokerParameter, kMaxParameters> parameters{};
  std::array<char, 1024> entry{};
};

/// An executor's last words. A kernel can forge them, but only about itself.
struct Report {
  enum class Kind : uint32_t {
    kSignal,    ///< `number` is the signal, and `address` where it struck.
    kError,     ///< `number` is a `Code`, and `message` the back end's.
    kOverrun,   ///< `number` is the argument that was written past.
    kUnderrun,  ///< `number` is the argument that was written before.
  };

  Kind kind = Kind::kError;
  /// `kMaxStreams` if it happened on no stream's own thread.
  uint32_t stream = kMaxStreams;
  uint32_t number = 0;
  uint32_t has_address = 0;
  uint64_t address = 0;
  std::array<char, 512> message{};
};

struct ControlSockets {
  Fd supervisor;
  Fd executor;
};

Result<ControlSockets> make_control_sockets();
/// False if the socket is full or closed. Never blocks. `descriptor` may be -1.
bool send_order(int socket, const Order& order, int descriptor);
/// Blocks. Empty once the supervisor has gone.
std::optional<std::pair<Order, Fd>> receive_order(int socket);

}  // namespace stoker::agent
