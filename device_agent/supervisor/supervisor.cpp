#include "device_agent/supervisor/supervisor.h"

namespace stoker::agent {
namespace {

/// How often timeouts and holds are checked while there is a client.
constexpr Duration kWatchPeriod = 25ms;
/// How often each device is asked whether it works.
constexpr Duration kProbePeriod = 1s;

}  // namespace

Supervisor::Supervisor(const host::Context& host, const AgentSettings& settings,
                       DeviceCatalog& catalog)
    : host_(host),
      settings_(settings),
      catalog_(catalog),
      published_(settings),
      commands_(host.metrics.counter("stoker_agent_commands_total",
                                     "Launches, loads and event operations that completed.")),
      refused_allocations_(host.metrics.counter("stoker_agent_out_of_memory_total",
                                                "Allocations refused for want of memory.")) {
  host.server.on_session_end([this](const rpc::Peer& peer) { remove_client(peer.session); });
  host.loop.every(kProbePeriod, [this] { probe_devices(); });
  update_gauges();
}

void Supervisor::add_client(rpc::SessionId session, std::unique_ptr<ClientContext> context) {
  auto proxy = std::make_unique<QueueProxy>(host_.loop, context->queue());
  clients_.emplace(session, Client{std::move(context), std::move(proxy)});
  // If another client holds the device, this one starts out paused.
  advance_holds();
  update_gauges();
  if (!watching_) {
    watch_all();
  }
}

void Supervisor::remove_client(rpc::SessionId session) {
  if (const auto found = clients_.find(session); found != clients_.end()) {
    ClientContext& context = *found->second.context;
    watch(context);
    holds_on(context.device()).release(context);
    clients_.erase(found);
    advance_holds();
    update_gauges();
  }
}

Result<Client*> Supervisor::find_client(rpc::SessionId session) {
  const auto found = clients_.find(session);
  if (found == clients_.end()) {
    return fail(Code::kDeviceLost, "this session has no device open; open it again");
  }
  return &found->second;
}

std::vector<ClientContext*> Supervisor::clients_on(const ManagedDevice& device) const {
  std::vector<ClientContext*> contexts;
  for (const auto& [session, client] : clients_) {
    if (&client.context->device() == &device) {
      contexts.push_back(client.context.get());
    }
  }
  return contexts;
}

void Supervisor::advance_holds() {
  for (auto& [device, queue] : holds_) {
    queue.advance(clients_on(*device), host_.clock.now(), settings_.hold_limit);
  }
}

void Supervisor::watch(ClientContext& client) {
  commands_.Increment(static_cast<double>(client.watch(host_.clock.now())));
}

void Supervisor::watch_all() {
  for (const auto& [session, client] : clients_) {
    watch(*client.context);
  }
  advance_holds();
  watching_ = !clients_.empty();
  if (watching_) {
    host_.loop.after(kWatchPeriod, [this] { watch_all(); });
  }
}

void Supervisor::probe_devices() {
  for (ManagedDevice* device : catalog_.known()) {
    device->probe_in_background();
    device->weights().age(kProbePeriod);
  }
  update_gauges();
}

void Supervisor::update_gauges() {
  for (const ManagedDevice* device : catalog_.known()) {
    const auto set = [&](const char* name, const char* help, uint64_t value) {
      host_.metrics.gauge(name, help, {{"device", device->name()}}).Set(static_cast<double>(value));
    };
    set("stoker_agent_clients", "Clients that have the device open.", clients_on(*device).size());
    set("stoker_agent_reserved_bytes", "Memory allocated, cached or published.",
        device->budget().used.count);
    set("stoker_agent_memory_limit_bytes", "The most memory that may be reserved.",
        device->budget().limit.count);
    set("stoker_agent_published_bytes", "Memory of published tensors.",
        published_.size_on(*device).count);
  }
}

}  // namespace stoker::agent
