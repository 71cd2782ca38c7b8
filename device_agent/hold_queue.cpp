#include "device_agent/hold_queue.h"

#include <algorithm>

namespace stoker::agent {

Status HoldQueue::request(const ClientContext& client, rpc::Call<schema::AgentHold> call) {
  if (std::ranges::count(claims_, &client, &Claim::client) != 0) {
    return fail(Code::kAlreadyExists, "this client holds the device already, or is waiting to");
  }
  claims_.push_back({&client, std::move(call)});
  return {};
}

bool HoldQueue::release(const ClientContext& client) {
  return std::erase_if(claims_, [&](const Claim& claim) { return claim.client == &client; }) != 0;
}

void HoldQueue::advance(std::span<ClientContext* const> clients, Instant now, Duration limit) {
  if (!claims_.empty() && now - claims_.front().since.value_or(now) > limit) {
    // One that was granted has had its answer.
    claims_.front().call.fail(fail(Code::kOverloaded,
                                   "another client's kernel has kept the device busy for {}; try "
                                   "later, or raise agent.hold_limit",
                                   to_string(limit)));
    claims_.pop_front();
  }
  bool quiet = true;
  for (ClientContext* client : clients) {
    const bool waits = !claims_.empty() && claims_.front().client != client;
    client->set_paused(waits);
    quiet = quiet && !(waits && client->is_running_kernel());
  }
  if (claims_.empty() || claims_.front().granted) {
    return;
  }
  Claim& next = claims_.front();
  next.granted = quiet;
  if (quiet || !next.since) {
    next.since = now;
  }
  if (quiet) {
    next.call.reply();
  }
}

}  // namespace stoker::agent
