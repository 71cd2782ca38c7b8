// Listing, opening and closing devices, and holding one against other clients.
#include <algorithm>
#include <limits>
#include <utility>

#include "device_agent/requests/routing.h"
#include "services/contracts/device/wire_layout.h"

namespace stoker::agent {
namespace {

/// Names a client in the log: by its key if it is on another host, and otherwise by its process.
std::string client_name(const rpc::Peer& peer) {
  return peer.remote() ? "key " + peer.grant->name : fmt::format("client {}", peer.pid);
}

/// Returns the highest x86-64 level that this host supports, for another host to pass as -march.
const char* instruction_set() {
  return __builtin_cpu_supports("x86-64-v4")   ? "x86-64-v4"
         : __builtin_cpu_supports("x86-64-v3") ? "x86-64-v3"
                                               : "x86-64";
}

void write_device(const Supervisor& supervisor, const ManagedDevice& device,
                  schema::AgentDevice::Builder to) {
  const StokerDeviceInfo& info = device.info();
  to.setName(device.name());
  to.setModel(info.model);
  to.setUuid(device.uuid());
  to.setTarget(info.target);
  to.setMemoryKind(static_cast<schema::AgentDevice::MemoryKind>(info.memory_kind));
  to.setMemoryBytes(info.memory_bytes);
  to.setComputeUnits(info.compute_units);
  to.setDriverVersion(info.driver_version);
  to.setMaxGrid(to_array_ptr(info.max_grid));
  to.setMaxBlock(to_array_ptr(info.max_block));
  to.setMaxBlockThreads(info.max_block_threads);
  to.setMaxSharedBytes(info.max_shared_bytes);
  to.setLost(device.health() ? "" : device.health().error().message);
  to.setClients(supervisor.clients_on(device).size());
  to.setReservedBytes(device.budget().used.count);
  to.setFaults(device.faults());
  to.setLastFault(device.last_fault());
  to.setInstructionSet(instruction_set());
  to.setEmulated((info.flags & STOKER_DEVICE_EMULATED) != 0);
}

Result<Reply<schema::AgentList>> handle_list(Supervisor& supervisor,
                                             const Call<schema::AgentList>& /*call*/) {
  Reply<schema::AgentList> reply;
  const auto& backends = supervisor.catalog().discover_all();
  const auto is_absent = [](const DeviceCatalog::Backend& entry) { return entry.devices.empty(); };
  auto absent = reply->initAbsent(std::ranges::count_if(backends, is_absent));
  for (unsigned i = 0; const DeviceCatalog::Backend& entry : backends) {
    if (is_absent(entry)) {
      absent[i].setBackend(entry.backend->name);
      absent[i++].setReason(entry.absent);
    }
  }
  const std::vector<ManagedDevice*> known = supervisor.catalog().known();
  auto devices = reply->initDevices(known.size());
  for (unsigned i = 0; i < known.size(); ++i) {
    write_device(supervisor, *known[i], devices[i]);
  }
  auto published = reply->initPublished(supervisor.published().all().size());
  for (unsigned i = 0; const auto& [key, entry] : supervisor.published().all()) {
    published[i].setName(entry.name);
    published[i].setDevice(entry.device->name());
    write_layout(entry.layout, published[i++].initLayout());
  }
  return reply;
}

Result<Reply<schema::AgentOpen>> handle_open(Supervisor& supervisor,
                                             const Call<schema::AgentOpen>& call) {
  const auto request = call.request();
  if (request.getQueueVersion() != kQueueVersion) {
    return fail(Code::kUnsupported,
                "the client's launch queue has version {} and the agent's {}; use one release",
                request.getQueueVersion(), kQueueVersion);
  }
  if (supervisor.find_client(call.peer().session)) {
    return fail(Code::kAlreadyExists, "this session has a device open already");
  }
  if (std::cmp_greater_equal(supervisor.client_count(), supervisor.settings().max_clients)) {
    return fail(Code::kOverloaded, "{} devices are open; close one, or raise agent.max_clients",
                supervisor.client_count());
  }

  STOKER_ASSIGN(ManagedDevice * device, supervisor.catalog().find(rpc::view(request.getDevice())));
  STOKER_TRY(device->probe());
  const Bytes allowed = supervisor.settings().client_quota.count != 0
                            ? supervisor.settings().client_quota
                            : device->budget().limit;
  const Allocator::Options options{.quota = std::min(allowed, Bytes{request.getMemoryQuota()}),
                                   .cache_limit = supervisor.settings().cache_limit,
                                   .debug = request.getDebug()};
  STOKER_ASSIGN(auto context, ClientContext::open(*device, options, supervisor.host().clock,
                                                  client_name(call.peer())));
  Reply<schema::AgentOpen> reply;
  STOKER_TRY(attach_descriptor(call.peer(), reply, context->queue_descriptor()));
  supervisor.add_client(call.peer().session, std::move(context));

  write_device(supervisor, *device, reply->initDevice());
  const auto timeout =
      std::chrono::ceil<std::chrono::milliseconds>(supervisor.settings().launch_timeout).count();
  // A timeout too long for the field becomes 0, which is no limit.
  reply->setLaunchTimeoutMillis(timeout > std::numeric_limits<uint32_t>::max() ? 0 : timeout);
  return reply;
}

Status handle_close(Supervisor& supervisor, const Call<schema::AgentClose>& call) {
  supervisor.remove_client(call.peer().session);
  return {};
}

/// The hold queue answers once the other clients' kernels have ended.
Status handle_hold(Supervisor& supervisor, Client& client, const Call<schema::AgentHold>& call) {
  STOKER_TRY(supervisor.holds_on(client.context->device()).request(*client.context, call));
  supervisor.advance_holds();
  return {};
}

Status handle_release(Supervisor& supervisor, Client& client,
                      const Call<schema::AgentRelease>& /*call*/) {
  if (!supervisor.holds_on(client.context->device()).release(*client.context)) {
    return fail(Code::kTimeout, "the device is not held; a hold ends after {} (agent.hold_limit)",
                to_string(supervisor.settings().hold_limit));
  }
  supervisor.advance_holds();
  return {};
}

}  // namespace

void route_device_requests(Supervisor& supervisor) {
  route(supervisor, handle_list);
  route(supervisor, handle_open);
  route(supervisor, handle_close);
  route_deferred(supervisor, handle_hold);
  route(supervisor, handle_release);
}

}  // namespace stoker::agent
