#include "device_agent/supervisor/client_context.h"

#include <algorithm>

#include "device_agent/supervisor/fault_report.h"
#include "services/host/log.h"

namespace stoker::agent {

Result<std::unique_ptr<ClientContext>> ClientContext::open(ManagedDevice& device,
                                                           Allocator::Options options,
                                                           const Clock& clock, std::string client) {
  auto context = std::make_unique<ClientContext>(device, options, clock, std::move(client));
  STOKER_ASSIGN(context->queue_, SharedMemory::create("stoker-queue", {sizeof(LaunchQueue)}));
  STOKER_ASSIGN(Fd descriptor, duplicate(context->queue_.descriptor()));
  context->queue_descriptor_ = std::make_shared<const Fd>(std::move(descriptor));
  context->queue_.close_descriptor();
  STOKER_TRY(context->bind_executor());
  return context;
}

ClientContext::~ClientContext() {
  device_.executors().retire(std::move(executor_));
  if (queue_descriptor_) {
    // Wake any other threads of the client that are still waiting on the queue.
    set_fault({});
  }
}

Result<const Allocator::Buffer*> ClientContext::allocate(Bytes size, std::string_view label) {
  auto buffer = allocator_.allocate(size, label);
  send_segment_changes();
  return buffer;
}

const Allocator::Buffer& ClientContext::attach(std::shared_ptr<const Memory> memory, Bytes size,
                                               std::string_view label) {
  const Allocator::Buffer& buffer = allocator_.attach(std::move(memory), size, label);
  send_segment_changes();
  return buffer;
}

Status ClientContext::free_buffer(uint64_t handle) {
  STOKER_TRY(allocator_.free(handle));
  send_segment_changes();
  return {};
}

void ClientContext::empty_cache() {
  allocator_.empty_cache();
  send_segment_changes();
}

Result<uint64_t> ClientContext::add_kernel(schema::AgentAddKernel::Request::Reader request) {
  STOKER_ASSIGN(const KernelStore::Kernel* kernel, kernels_.add(request));
  send(kernel->message, kernel->binary);
  return kernel->message.id;
}

Result<uint64_t> ClientContext::add_model(std::string_view name, const Path& parent,
                                          bool needs_libtorch) {
  const bool is_first = needs_libtorch && !std::exchange(uses_libtorch_, true);
  if (is_first && executor_ && kernels_.all().empty() && device_.executors().has_fork_server()) {
    // The client has no kernels, so nothing can be running. Swap the executor for one from the fork
    // server, which is quicker than having this one load libtorch.
    executor_.reset();
    if (const Status bound = bind_executor(); !bound) {
      set_fault(bound.error());
    }
  }
  STOKER_ASSIGN(const KernelStore::Kernel* model, kernels_.add_model(name, parent));
  send(model->message);
  return model->message.id;
}

Result<uint64_t> ClientContext::attach_weights(uint64_t model, std::string_view name) {
  STOKER_ASSIGN(StoredModel* const held, kernels_.find_model(model));
  const std::shared_ptr<const Memory> memory = device_.weights().find(name);
  if (!memory) {
    return uint64_t{0};
  }
  const auto [place, is_new] = held->weights.try_emplace(std::string(name));
  if (is_new) {
    place->second = attach(memory, memory->size, "a model's weights").handle;
  }
  const Allocator::Buffer* buffer = allocator_.find(place->second);
  return buffer != nullptr ? buffer->segment : 0;
}

Status ClientContext::free_kernel(uint64_t handle) {
  STOKER_ASSIGN(const KernelStore::Kernel removed, kernels_.remove(handle));
  send({.kind = ControlMessage::Kind::kDropKernel, .id = handle});
  if (removed.model) {
    for (const auto& [name, buffer] : removed.model->weights) {
      STOKER_TRY(free_buffer(buffer));
    }
  }
  return {};
}

Status ClientContext::start_stream(uint32_t index) {
  if (index >= kMaxStreams || streams_[index]) {
    return fail(Code::kInvalidArgument, "stream {} is running already, or past the limit", index);
  }
  streams_.set(index);
  send({.kind = ControlMessage::Kind::kStartStream, .id = index});
  return {};
}

uint64_t ClientContext::watch(Instant now) {
  if (executor_ && !device_.health()) {
    // On a wedged GPU even a killed process may never exit, so report the fault now instead of
    // waiting for the executor to end.
    device_.executors().retire(std::move(executor_));
    device_.count_fault(device_.health().error());
    set_fault(device_.health().error());
  }
  if (executor_ && !overdue_) {
    overdue_ = watchdog_.check(queue(), now);
    if (overdue_) {
      executor_->kill();
    }
  }
  uint64_t completed = 0;
  for (const CommandRing& ring : queue().rings) {
    completed += ring.completed;
  }
  // A kernel can overwrite the shared counts, so limit what it can add to the metric.
  return std::min<uint64_t>(completed - std::exchange(counted_, completed), 1U << 20U);
}

Error ClientContext::recover() {
  // There is still an executor only if a stray write, and not the supervisor, set `faulted`. It
  // must be gone before the rings are reset, so in this rare case the loop blocks until it exits.
  executor_.reset();
  const Error fault =
      std::exchange(fault_, std::nullopt)
          .value_or(fail(Code::kKernelFault, "a stray write damaged the launch queue"));
  counted_ = 0;
  for (CommandRing& ring : queue().rings) {
    const uint64_t submitted = ring.submitted;
    ring.started = ring.completed = submitted;
    counted_ += submitted;
  }
  queue().paused = paused_ ? 1 : 0;
  queue().faulted = 0;
  if (const Status bound = bind_executor(); !bound) {
    set_fault(bound.error());
  }
  return fault;
}

ClientContext::CrashSite ClientContext::take_crash_site() {
  const std::optional<CrashReport> crash = std::exchange(crash_, std::nullopt);
  auto binary = crash ? kernels_.read_binary_with_lines(crash->binary) : std::nullopt;
  if (!crash || !binary) {
    return {};
  }
  return {*std::move(binary), {crash->frames.begin(), std::ranges::find(crash->frames, 0U)}};
}

void ClientContext::set_paused(bool paused) {
  if (std::exchange(paused_, paused) != paused) {
    queue().paused = paused ? 1 : 0;
    for (CommandRing& ring : queue().rings) {
      ring.work.ring();
    }
  }
}

bool ClientContext::is_running_kernel() const {
  return executor_ && std::ranges::any_of(queue().rings, running_command);
}

Status ClientContext::bind_executor() {
  STOKER_TRY(device_.health());
  STOKER_ASSIGN(executor_, uses_libtorch_ ? device_.executors().take_for_models()
                                          : device_.executors().take());
  executor_->on_end([this](const ExecutorProcess::Ending& ending) { on_executor_end(ending); });
  watchdog_ = Watchdog(device_.has_driver());
  overdue_.reset();
  send({.kind = ControlMessage::Kind::kBind}, queue_descriptor_);
  last_segment_sent_ = 0;
  send_segment_changes();
  for (const auto& [handle, kernel] : kernels_.all()) {
    send(kernel.message, kernel.binary);
  }
  for (uint32_t index = 0; index < kMaxStreams; ++index) {
    if (streams_[index]) {
      send({.kind = ControlMessage::Kind::kStartStream, .id = index});
    }
  }
  return {};
}

void ClientContext::send(const ControlMessage& message, std::shared_ptr<const Fd> descriptor) {
  if (executor_) {
    executor_->send(message, std::move(descriptor));
  }
}

void ClientContext::send_segment_changes() {
  using Use = Allocator::Segment::Use;
  for (const uint64_t id : allocator_.take_released()) {
    send({.kind = ControlMessage::Kind::kDropSegment, .id = id});
    released_.push_back(id);
  }
  const auto& segments = allocator_.segments();
  for (auto next = segments.upper_bound(last_segment_sent_); next != segments.end(); ++next) {
    const auto& [id, segment] = *next;
    ControlMessage message{.kind = ControlMessage::Kind::kAddSegment,
                           .read_only = segment.use == Use::kAttached ? 1U : 0U,
                           .id = id,
                           .bytes = segment.memory->size.count};
    if (segment.use == Use::kGuarded) {
      const Allocator::Buffer* buffer = allocator_.find(segment.occupant);
      message.guarded = 1;
      message.guarded_offset = buffer->offset;
      message.guarded_bytes = buffer->size.count;
    }
    send(message, {segment.memory, &segment.memory->descriptor});
    last_segment_sent_ = id;
  }
}

void ClientContext::on_executor_end(const ExecutorProcess::Ending& ending) {
  const FaultEvidence evidence{ending, overdue_, queue(), kernels_, allocator_};
  const Status device = device_.probe();
  Error fault = device ? explain_fault(evidence)
                       : within(name_running_work(evidence) + " did not finish", device.error());
  log::warning("{}, {}: {}", device_.name(), client_, fault.message);
  device_.count_fault(fault);
  crash_ = ending.report;
  executor_.reset();
  set_fault(std::move(fault));
}

void ClientContext::set_fault(Error fault) {
  fault_ = std::move(fault);
  queue().faulted = 1;
  for (uint32_t index = 0; index < kMaxStreams; ++index) {
    if (streams_[index]) {
      queue().rings[index].progress.wake();
    }
  }
}

}  // namespace stoker::agent
