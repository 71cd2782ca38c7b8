#include "device_agent/supervisor/supervisor.h"

#include <algorithm>
#include <limits>

#include "services/contracts/device/wire_layout.h"

namespace stoker::agent {
namespace {

using namespace schema;

constexpr Duration kWatchPeriod = 25ms;
constexpr Duration kProbePeriod = 1s;

template <class List>
auto as_list(const List& values) {
  return kj::arrayPtr(std::data(values), std::size(values));
}

template <class Message>
Status attach_copy(const rpc::Peer& peer, Message& reply, int descriptor) {
  if (!peer.remote()) {
    STOKER_ASSIGN(Fd copy, duplicate(descriptor));
    reply.attach(std::move(copy));
  }
  return {};
}

void write_place(const ClientContext& context, const Allocator::Buffer& buffer,
                 AgentBuffer::Builder to) {
  to.setHandle(buffer.handle);
  to.setSegment(buffer.segment);
  to.setSegmentBytes(context.allocator().segments().at(buffer.segment).memory->size.count);
  to.setOffset(buffer.offset);
}

std::string name_of(const rpc::Peer& peer) {
  return peer.remote() ? "key " + peer.grant->name : fmt::format("client {}", peer.pid);
}

/// The highest standard level that this host's processor has.
const char* instruction_set() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("x86-64-v4")   ? "x86-64-v4"
         : __builtin_cpu_supports("x86-64-v3") ? "x86-64-v3"
                                               : "x86-64";
#else
  return "armv8-a";
#endif
}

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
  route<AgentList>([this](Call<AgentList> call) { call.finish(list()); });
  route<AgentOpen>([this](Call<AgentOpen> call) { call.finish(open(call)); });
  route<AgentClose>([this](Call<AgentClose> call) {
    close(call.peer().session);
    call.reply();
  });
  host.server.on_session_end([this](const rpc::Peer& peer) { close(peer.session); });
  serve(&Supervisor::allocate);
  serve(&Supervisor::free);
  serve(&Supervisor::memory_stats);
  serve(&Supervisor::add_kernel);
  serve_later(&Supervisor::open_model);
  serve(&Supervisor::model_file);
  serve(&Supervisor::model_weights);
  serve(&Supervisor::start_stream);
  serve(&Supervisor::recover);
  serve(&Supervisor::stage);
  serve(&Supervisor::publish);
  serve(&Supervisor::attach);
  serve(&Supervisor::unpublish);
  serve(&Supervisor::release);
  serve_later(&Supervisor::hold);
  serve_later(&Supervisor::relay);
  serve_later(&Supervisor::write);
  serve_later(&Supervisor::read);

  host.loop.every(kProbePeriod, [this] {
    for (ManagedDevice* device : catalog_.known()) {
      std::ignore = device->probe();
      device->weights().age(kProbePeriod);
    }
    update_gauges();
  });
  update_gauges();
}

template <class Method, class Handler>
void Supervisor::route(Handler handler) {
  host_.server.handle<Method>(std::move(handler));
  host_.server.expose<Method>(rpc::Right::kRun);
}

template <class Method, class Outcome>
void Supervisor::serve(Outcome (Supervisor::*handler)(Client&, Call<Method>)) {
  route<Method>([this, handler](Call<Method> call) {
    const Result<Client*> client = client_of(call.peer());
    client ? call.finish((this->*handler)(**client, call)) : call.fail(client.error());
  });
}

template <class Method>
void Supervisor::serve_later(Status (Supervisor::*handler)(Client&, Call<Method>)) {
  route<Method>([this, handler](Call<Method> call) {
    const Result<Client*> client = client_of(call.peer());
    if (const Status taken = client ? (this->*handler)(**client, call) : client.error(); !taken) {
      call.fail(taken.error());
    }
  });
}

Result<Supervisor::Client*> Supervisor::client_of(const rpc::Peer& peer) {
  const auto found = clients_.find(peer.session);
  if (found == clients_.end()) {
    return fail(Code::kDeviceLost, "this session has no device open; open it again");
  }
  return &found->second;
}

Supervisor::Reply<AgentList> Supervisor::list() {
  rpc::Call<AgentList>::Reply reply;
  const auto& families = catalog_.discover_all();
  const auto is_absent = [](const DeviceCatalog::Backend& family) {
    return family.devices.empty();
  };
  auto absent = reply->initAbsent(std::ranges::count_if(families, is_absent));
  for (unsigned i = 0; const DeviceCatalog::Backend& family : families) {
    if (is_absent(family)) {
      absent[i].setBackend(family.backend->name);
      absent[i++].setReason(family.absent);
    }
  }
  const std::vector<ManagedDevice*> known = catalog_.known();
  auto devices = reply->initDevices(known.size());
  for (unsigned i = 0; i < known.size(); ++i) {
    describe(*known[i], devices[i]);
  }
  auto published = reply->initPublished(published_.all().size());
  for (unsigned i = 0; const auto& [key, entry] : published_.all()) {
    published[i].setName(entry.name);
    published[i].setDevice(entry.device->name());
    write_layout(entry.layout, published[i++].initLayout());
  }
  return reply;
}

Supervisor::Reply<AgentOpen> Supervisor::open(Call<AgentOpen> call) {
  const auto request = call.request();
  if (request.getQueueVersion() != kQueueVersion) {
    return fail(Code::kUnsupported,
                "the client's launch queue has version {} and the agent's {}; use one release",
                request.getQueueVersion(), kQueueVersion);
  }
  if (clients_.contains(call.peer().session)) {
    return fail(Code::kAlreadyExists, "this session has a device open already");
  }
  if (std::ssize(clients_) >= settings_.max_clients) {
    return fail(Code::kOverloaded, "{} devices are open; close one, or raise agent.max_clients",
                clients_.size());
  }
  STOKER_ASSIGN(ManagedDevice * device, catalog_.find(rpc::view(request.getDevice())));
  STOKER_TRY(device->probe());
  const Bytes allowed =
      settings_.client_quota.count != 0 ? settings_.client_quota : device->budget().limit;
  const Allocator::Options options{.quota = std::min(allowed, Bytes{request.getMemoryQuota()}),
                                   .cache_limit = settings_.cache_limit,
                                   .debug = request.getDebug()};
  STOKER_ASSIGN(auto context,
                ClientContext::open(*device, options, host_.clock, name_of(call.peer())));
  rpc::Call<AgentOpen>::Reply reply;
  STOKER_TRY(attach_copy(call.peer(), reply, context->queue_descriptor()));
  auto proxy = std::make_unique<QueueProxy>(host_.loop, context->queue());
  clients_.emplace(call.peer().session, Client{std::move(context), std::move(proxy)});
  describe(*device, reply->initDevice());
  const auto timeout =
      std::chrono::ceil<std::chrono::milliseconds>(settings_.launch_timeout).count();
  reply->setLaunchTimeoutMillis(timeout > std::numeric_limits<uint32_t>::max() ? 0 : timeout);
  advance_holds();
  update_gauges();
  if (!watching_) {
    watch();
  }
  return reply;
}

void Supervisor::close(rpc::SessionId session) {
  if (const auto found = clients_.find(session); found != clients_.end()) {
    ClientContext& context = *found->second.context;
    commands_.Increment(static_cast<double>(context.watch(host_.clock.now())));
    holds_[&context.device()].release(context);
    clients_.erase(found);
    advance_holds();
    update_gauges();
  }
}

Supervisor::Reply<AgentAllocate> Supervisor::allocate(Client& client, Call<AgentAllocate> call) {
  const auto buffer =
      client.context->allocate({call.request().getBytes()}, rpc::view(call.request().getLabel()));
  if (!buffer) {
    refused_allocations_.Increment(buffer.error().code == Code::kOutOfMemory ? 1 : 0);
    return buffer.error();
  }
  rpc::Call<AgentAllocate>::Reply reply;
  const Memory& memory = *client.context->allocator().segments().at((*buffer)->segment).memory;
  if (const Status copied = attach_copy(call.peer(), reply, memory.descriptor.get()); !copied) {
    std::ignore = client.context->free_buffer((*buffer)->handle);
    return copied.error();
  }
  write_place(*client.context, **buffer, reply->initBuffer());
  reply->setReleasedSegments(as_list(client.context->take_released()));
  return reply;
}

Supervisor::Reply<AgentFree> Supervisor::free(Client& client, Call<AgentFree> call) {
  for (const uint64_t handle : call.request().getBuffers()) {
    STOKER_TRY(client.context->free_buffer(handle));
  }
  for (const uint64_t handle : call.request().getKernels()) {
    STOKER_TRY(client.context->free_kernel(handle));
  }
  if (call.request().getEmptyCache()) {
    client.context->empty_cache();
  }
  rpc::Call<AgentFree>::Reply reply;
  reply->setReleasedSegments(as_list(client.context->take_released()));
  return reply;
}

Supervisor::Reply<AgentMemoryStats> Supervisor::memory_stats(Client& client,
                                                             Call<AgentMemoryStats> /*call*/) {
  const Allocator& allocator = client.context->allocator();
  rpc::Call<AgentMemoryStats>::Reply reply;
  reply->setAllocatedBytes(allocator.stats().allocated.count);
  reply->setPeakAllocatedBytes(allocator.stats().peak_allocated.count);
  reply->setReservedBytes(allocator.stats().reserved.count);
  reply->setQuotaBytes(allocator.options().quota.count);
  reply->setBuffers(allocator.buffer_count());
  reply->setAllocations(allocator.stats().allocations);
  reply->setCacheHits(allocator.stats().cache_hits);
  auto history = reply->initHistory(allocator.history().records().size());
  for (unsigned i = 0; const AllocationHistory::Record& record : allocator.history().records()) {
    auto to = history[i++];
    to.setAction(record.action);
    to.setBytes(record.size.count);
    to.setBuffer(record.buffer);
    to.setLabel(record.label);
    to.setNanos(record.time.count());
  }
  return reply;
}

Supervisor::Reply<AgentAddKernel> Supervisor::add_kernel(Client& client,
                                                         Call<AgentAddKernel> call) {
  STOKER_ASSIGN(const uint64_t handle, client.context->add_kernel(call.request()));
  rpc::Call<AgentAddKernel>::Reply reply;
  reply->setHandle(handle);
  return reply;
}

Status Supervisor::start_stream(Client& client, Call<AgentStartStream> call) {
  return client.context->start_stream(call.request().getIndex());
}

Supervisor::Reply<AgentRecover> Supervisor::recover(Client& client, Call<AgentRecover> /*call*/) {
  commands_.Increment(static_cast<double>(client.context->watch(host_.clock.now())));
  const Error fault = client.context->recover();
  rpc::Call<AgentRecover>::Reply reply;
  reply->setCode(static_cast<uint16_t>(fault.code));
  reply->setMessage(fault.message);
  return reply;
}

Supervisor::Reply<AgentStage> Supervisor::stage(Client& client, Call<AgentStage> call) {
  client.staged.reset();
  STOKER_ASSIGN(Layout layout, read_layout(call.request().getLayout()));
  ManagedDevice& device = client.context->device();
  const std::string_view name = rpc::view(call.request().getName());
  STOKER_ASSIGN(client.staged, call.request().getWeights()
                                   ? PublishedStore::stage_weights(device, name, std::move(layout))
                                   : published_.stage(device, name, std::move(layout)));
  rpc::Call<AgentStage>::Reply reply;
  reply->setSegmentBytes(client.staged->memory->size.count);
  STOKER_TRY(attach_copy(call.peer(), reply, client.staged->memory->descriptor.get()));
  return reply;
}

Status Supervisor::publish(Client& client, Call<AgentPublish> /*call*/) {
  if (!client.staged) {
    return fail(Code::kInvalidArgument, "nothing has been staged for publishing");
  }
  return published_.commit(*std::exchange(client.staged, std::nullopt));
}

Supervisor::Reply<AgentAttach> Supervisor::attach(Client& client, Call<AgentAttach> call) {
  const auto names = call.request().getNames();
  if (names.size() > rpc::kMaxDescriptors) {
    return fail(Code::kInvalidArgument, "a request can attach {} tensors", rpc::kMaxDescriptors);
  }
  rpc::Call<AgentAttach>::Reply reply;
  std::vector<const PublishedStore::Entry*> entries;
  for (const auto name : names) {
    STOKER_ASSIGN(entries.emplace_back(),
                  published_.find(client.context->device(), rpc::view(name)));
    STOKER_TRY(attach_copy(call.peer(), reply, entries.back()->memory->descriptor.get()));
  }
  auto tensors = reply->initTensors(names.size());
  for (unsigned i = 0; const PublishedStore::Entry* entry : entries) {
    const auto& buffer = client.context->attach(entry->memory, {entry->layout.bytes}, entry->name);
    write_place(*client.context, buffer, tensors[i].initBuffer());
    write_layout(entry->layout, tensors[i++].initLayout());
  }
  return reply;
}

Status Supervisor::unpublish(Client& client, Call<AgentUnpublish> call) {
  return published_.remove(client.context->device(), rpc::view(call.request().getName()));
}

Status Supervisor::hold(Client& client, Call<AgentHold> call) {
  STOKER_TRY(holds_[&client.context->device()].request(*client.context, call));
  advance_holds();
  return {};
}

Status Supervisor::release(Client& client, Call<AgentRelease> /*call*/) {
  if (!holds_[&client.context->device()].release(*client.context)) {
    return fail(Code::kTimeout, "the device is not held; a hold ends after {} (agent.hold_limit)",
                to_string(settings_.hold_limit));
  }
  advance_holds();
  return {};
}

Status Supervisor::relay(Client& client, Call<AgentRelay> call) {
  return client.proxy->accept(call);
}

Status Supervisor::write(Client& client, Call<AgentWrite> call) {
  STOKER_ASSIGN(const auto segment, segment_of(client, call.request().getRange().getSegment()));
  return copier_.write(segment, call);
}

Status Supervisor::read(Client& client, Call<AgentRead> call) {
  STOKER_ASSIGN(const auto segment, segment_of(client, call.request().getRange().getSegment()));
  return copier_.read(segment, call);
}

Result<SegmentCopier::Segment> Supervisor::segment_of(const Client& client, uint64_t id) {
  const ManagedDevice& device = client.context->device();
  if (id == 0 && client.staged) {
    return SegmentCopier::Segment{device, *client.staged->memory};
  }
  const auto& segments = client.context->allocator().segments();
  const auto found = segments.find(id);
  if (found == segments.end()) {
    return fail(Code::kInvalidArgument, "this client has no segment {}", id);
  }
  return SegmentCopier::Segment{device, *found->second.memory,
                                found->second.use == Allocator::Segment::Use::kAttached};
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

void Supervisor::describe(const ManagedDevice& device, AgentDevice::Builder to) const {
  const StokerDeviceInfo& info = device.info();
  to.setName(device.name());
  to.setModel(info.model);
  to.setUuid(device.uuid());
  to.setTarget(info.target);
  to.setMemoryKind(static_cast<AgentDevice::MemoryKind>(info.memory_kind));
  to.setMemoryBytes(info.memory_bytes);
  to.setComputeUnits(info.compute_units);
  to.setDriverVersion(info.driver_version);
  to.setMaxGrid(as_list(info.max_grid));
  to.setMaxBlock(as_list(info.max_block));
  to.setMaxBlockThreads(info.max_block_threads);
  to.setMaxSharedBytes(info.max_shared_bytes);
  to.setLost(device.health() ? "" : device.health().error().message);
  to.setClients(clients_on(device).size());
  to.setReservedBytes(device.budget().used.count);
  to.setFaults(device.faults());
  to.setLastFault(device.last_fault());
  to.setInstructionSet(instruction_set());
  to.setEmulated((info.flags & STOKER_DEVICE_EMULATED) != 0);
}

void Supervisor::advance_holds() {
  for (auto& [device, queue] : holds_) {
    queue.advance(clients_on(*device), host_.clock.now(), settings_.hold_limit);
  }
}

void Supervisor::watch() {
  for (const auto& [session, client] : clients_) {
    commands_.Increment(static_cast<double>(client.context->watch(host_.clock.now())));
  }
  advance_holds();
  watching_ = !clients_.empty();
  if (watching_) {
    host_.loop.after(kWatchPeriod, [this] { watch(); });
  }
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
