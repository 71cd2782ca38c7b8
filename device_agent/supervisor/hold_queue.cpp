#include "device_agent/supervisor/hold_queue.h"

#include <algorithm>

namespace stoker::agent {
namespace {

/// How long the other clients stay paused while a request waits for a running kernel to end.
constexpr Duration kLongestPauseWhileBlocked = 500ms;

}  // namespace

Status HoldQueue::request(const ClientContext& client, rpc::Call<schema::AgentHold> call) {
  if (std::ranges::count(requests_, &client, &Request::client) != 0) {
    return fail(Code::kAlreadyExists, "this client holds the device already, or is waiting to");
  }
  requests_.push_back({&client, std::move(call)});
  return {};
}

bool HoldQueue::release(const ClientContext& client) {
  return std::erase_if(requests_,
                       [&](const Request& queued) { return queued.client == &client; }) != 0;
}

void HoldQueue::advance(std::span<ClientContext* const> clients, Instant now, Duration limit) {
  if (!requests_.empty() && now - requests_.front().since.value_or(now) > limit) {
    // A granted request has been answered already, so for it this call does nothing.
    requests_.front().call.fail(fail(Code::kOverloaded,
                                     "another client's kernel has kept the device busy for {}; try "
                                     "later, or raise agent.hold_limit",
                                     to_string(limit)));
    requests_.pop_front();
  }
  const auto waits = [&](const ClientContext* client) {
    return !requests_.empty() && requests_.front().client != client;
  };
  const auto obstructs = [&](const ClientContext* client) {
    return waits(client) && client->is_running_kernel();
  };
  // If one client's long kernel keeps the request waiting, resume the idle clients meanwhile. Only
  // the busy ones stay paused, so that they start nothing more.
  const bool blocked = std::ranges::any_of(clients, obstructs) && !requests_.front().granted &&
                       now - requests_.front().since.value_or(now) > kLongestPauseWhileBlocked;
  for (ClientContext* client : clients) {
    client->set_paused(blocked ? obstructs(client) : waits(client));
  }
  const bool quiet = !blocked && std::ranges::none_of(clients, obstructs);
  if (requests_.empty() || requests_.front().granted) {
    return;
  }
  Request& next = requests_.front();
  next.granted = quiet;
  if (quiet || !next.since) {
    next.since = now;
  }
  if (quiet) {
    next.call.reply();
  }
}

}  // namespace stoker::agent
