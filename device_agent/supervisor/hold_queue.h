#pragma once

#include <deque>
#include <optional>
#include <span>

#include "device_agent/supervisor/client_context.h"
#include "services/rpc/call.h"

namespace stoker::agent {

/// Gives one device to one client at a time, in the order asked. For the loop's thread only.
class HoldQueue {
 public:
  Status request(const ClientContext& client, rpc::Call<schema::AgentHold> call);
  /// Ends the client's hold or its wait for one. False if it had neither.
  bool release(const ClientContext& client);
  /// Pauses and resumes the device's clients, grants the hold once the others are quiet, and takes
  /// it back after `limit`. The wait for quiet has the same limit. Call it after any change, and
  /// periodically.
  void advance(std::span<ClientContext* const> clients, Instant now, Duration limit);

 private:
  struct Claim {
    const ClientContext* client;
    rpc::Call<schema::AgentHold> call;
    bool granted = false;
    /// When it came to the front, and then when it was granted.
    std::optional<Instant> since{};
  };

  std::deque<Claim> claims_;
};

}  // namespace stoker::agent
