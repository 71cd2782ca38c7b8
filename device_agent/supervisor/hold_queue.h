#pragma once

#include <deque>
#include <optional>
#include <span>

#include "device_agent/supervisor/client_context.h"
#include "services/rpc/call.h"

namespace stoker::agent {

/// The clients that want one device to themselves, in the order that they asked. A client takes
/// such a *hold* to time kernels undisturbed, and the device's other clients are paused while it
/// lasts. Use it only on the event loop's thread.
class HoldQueue {
 public:
  /// Queues the request, which `advance` answers later. `AlreadyExists` if the client has a hold or
  /// is waiting for one.
  Status request(const ClientContext& client, rpc::Call<schema::AgentHold> call);
  /// Ends the client's hold, or its wait for one, and returns false if it had neither. Call it
  /// before the client is destroyed.
  bool release(const ClientContext& client);
  /// Pauses or resumes each of the device's `clients`, and grants the first request once no other
  /// client's kernel is running. A hold ends after `limit`, and a request that has been first in
  /// line for that long fails with `Overloaded`. Call this after every change, and periodically.
  void advance(std::span<ClientContext* const> clients, Instant now, Duration limit);

 private:
  struct Request {
    const ClientContext* client;
    rpc::Call<schema::AgentHold> call;
    bool granted = false;
    /// When the request reached the front of the queue or, once granted, when the hold began.
    std::optional<Instant> since{};
  };

  std::deque<Request> requests_;
};

}  // namespace stoker::agent
