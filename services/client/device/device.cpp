// `Device` of stoker/device.h: opening and listing devices, and their memory and streams. Its
// methods for kernels, graphs and models are in kernel.cpp, graph.cpp and model/load.cpp.
#include <fmt/format.h>

#include "common/text.h"
#include "services/client/device/handles.h"
#include "services/client/device/remote_memory_port.h"
#include "services/contracts/device/cuda_memory_port.h"
#include "services/contracts/device/wire_layout.h"

namespace stoker {
namespace {

using agent::AgentSession;
using agent::Layout;
using agent::Submitter;

std::array<uint32_t, 3> read_extents(capnp::List<uint32_t>::Reader list) {
  return list.size() == 3 ? std::array{list[0], list[1], list[2]} : std::array<uint32_t, 3>{};
}

std::string full_name(capnp::Text::Reader name, std::optional<std::string_view> address) {
  return address ? fmt::format("{}@{}", rpc::view(name), trim(*address)) : name.cStr();
}

DeviceInfo read_info(schema::AgentDevice::Reader device, std::optional<std::string_view> address) {
  return {.name = full_name(device.getName(), address),
          .remote = address.has_value(),
          .model = device.getModel(),
          .uuid = device.getUuid(),
          .target = device.getTarget(),
          .memory_bytes = device.getMemoryBytes(),
          .compute_units = device.getComputeUnits(),
          .driver_version = device.getDriverVersion(),
          .max_grid = read_extents(device.getMaxGrid()),
          .max_block = read_extents(device.getMaxBlock()),
          .max_block_threads = device.getMaxBlockThreads(),
          .max_shared_bytes = device.getMaxSharedBytes(),
          .lost = device.getLost(),
          .clients = device.getClients(),
          .reserved_bytes = device.getReservedBytes(),
          .faults = device.getFaults(),
          .last_fault = device.getLastFault()};
}

Result<std::unique_ptr<agent::MemoryPort>> open_port(const std::shared_ptr<AgentSession>& session,
                                                     schema::AgentDevice::Reader device) {
  if (session->remote()) {
    return agent::remote_memory_port(session);
  }
  return agent::open_memory_port(static_cast<uint32_t>(device.getMemoryKind()),
                                 rpc::view(device.getUuid()));
}

Result<SharedMemory> map_queue(const AgentSession& session,
                               const rpc::Reply<schema::AgentOpen>& reply) {
  if (session.remote()) {
    return SharedMemory::create("stoker-queue", {sizeof(agent::LaunchQueue)});
  }
  STOKER_ASSIGN(Fd descriptor, session.take_descriptor(reply));
  return SharedMemory::map(std::move(descriptor), SharedMemory::Access::kReadWrite);
}

}  // namespace

Result<DeviceList> list_devices(const Stack& stack, std::optional<std::string_view> address) {
  STOKER_ASSIGN(const auto session, AgentSession::connect(stack, address));
  rpc::Request<schema::AgentList> request;
  STOKER_ASSIGN(const auto reply, session->ask<schema::AgentList>(request));
  DeviceList list;
  for (const auto device : reply->getDevices()) {
    list.devices.push_back(read_info(device, address));
  }
  for (const auto absent : reply->getAbsent()) {
    list.absent.emplace(absent.getBackend(), absent.getReason());
  }
  for (const auto published : reply->getPublished()) {
    STOKER_ASSIGN(const Layout layout, agent::read_layout(published.getLayout()));
    list.published.push_back({published.getName(), full_name(published.getDevice(), address),
                              layout.dtype, layout.shape, layout.bytes});
  }
  return list;
}

Result<Device> Device::open(std::string_view name, const DeviceOptions& options) {
  auto device = std::make_shared<Impl>();
  device->stack = options.stack;
  std::optional<std::string_view> address;
  if (const std::size_t at = name.find('@'); at != std::string_view::npos) {
    address = name.substr(at + 1);
    name = name.substr(0, at);
  }
  STOKER_ASSIGN(device->session, AgentSession::connect(options.stack, address));
  rpc::Request<schema::AgentOpen> request;
  std::string identity = lower_case(trim(name));
  if (!address) {
    STOKER_ASSIGN(identity, agent::identify_cuda_device(identity));
  }
  request->setDevice(identity);
  request->setQueueVersion(agent::kQueueVersion);
  request->setDebug(options.debug);
  if (options.memory_quota) {
    request->setMemoryQuota(*options.memory_quota);
  }
  STOKER_ASSIGN(const auto reply, device->session->ask<schema::AgentOpen>(request));
  device->info = read_info(reply->getDevice(), address);
  device->instruction_set = reply->getDevice().getInstructionSet();
  device->emulated = reply->getDevice().getEmulated();
  device->launch_timeout_ms = reply->getLaunchTimeoutMillis();
  STOKER_ASSIGN(auto port, open_port(device->session, reply->getDevice()));
  if (const dlpack::Device here = port->device(); here.device_type == dlpack::DeviceType::kCuda) {
    device->info.name = fmt::format("cuda:{}", here.device_id);
  }
  device->memory = std::make_shared<agent::DeviceMemory>(device->session, std::move(port));
  STOKER_ASSIGN(auto queue, map_queue(*device->session, reply));
  if (queue.size().count < sizeof(agent::LaunchQueue)) {
    return fail(Code::kUnsupported, "the device agent is of another release; restart it");
  }
  queue.close_descriptor();
  device->submitter = std::make_unique<Submitter>(device->session, std::move(queue));

  // Run one command before returning, so that an executor which cannot start fails the open.
  Device opened(std::move(device));
  STOKER_ASSIGN(const Event running, opened.default_stream().record());
  STOKER_TRY(running.synchronize());
  return opened;
}

Result<Device> Device::open_first(std::span<const std::string> names,
                                  const DeviceOptions& options) {
  std::map<std::string, std::string> passed_over;
  std::vector<std::string> reasons;
  std::optional<Device> last_resort;
  for (std::size_t next = 1; const std::string& name : names) {
    Result<Device> device = open(name, options);
    const auto later = names.subspan(next++);
    if (device) {
      device->impl_->later_choices.assign(later.begin(), later.end());
    }
    if (device && device->impl_->emulated) {
      device->impl_->passed_over = passed_over;
      last_resort = last_resort.value_or(*device);
      passed_over.emplace(name,
                          device->info().model + " only imitates a GPU; name it alone to use it");
      continue;
    }
    if (device) {
      device->impl_->passed_over = std::move(passed_over);
      return device;
    }
    if (device.error().code == Code::kCancelled) {
      return device;
    }
    passed_over.emplace(name, device.error().message);
    reasons.push_back(fmt::format("{}: {}", printable(name), device.error().message));
  }
  if (last_resort) {
    return *last_resort;
  }
  return names.empty() ? fail(Code::kInvalidArgument, "the list of devices is empty")
                       : fail(Code::kUnavailable, "no device works. {}", fmt::join(reasons, ". "));
}

const DeviceInfo& Device::info() const { return impl_->info; }

const std::map<std::string, std::string>& Device::passed_over() const { return impl_->passed_over; }

Result<Tensor> Device::empty(dlpack::DataType dtype, std::vector<int64_t> shape,
                             std::string_view label) const {
  STOKER_ASSIGN(Layout layout, Layout::of(dtype, std::move(shape)));
  return agent::allocate_tensor(impl_, std::move(layout), label);
}

Result<Tensor> Device::tensor(const dlpack::Tensor& source, uint64_t dlpack_flags,
                              std::string_view label) const {
  STOKER_ASSIGN(const auto from, agent::StridedView::of(source, dlpack_flags));
  STOKER_ASSIGN(Tensor copy, agent::allocate_tensor(impl_, from.layout(), label));
  STOKER_TRY(impl_->memory->port().write(from, copy.impl()->data()));
  return copy;
}

std::optional<Tensor> Device::find(const dlpack::Tensor& view) const {
  const auto checked = agent::StridedView::of(view, 0);
  if (!impl_->session->check() || !checked || !checked->dense() ||
      view.device != impl_->memory->port().device()) {
    return std::nullopt;
  }
  auto buffer = impl_->memory->find(checked->span());
  if (!buffer) {
    return std::nullopt;
  }
  const auto offset = static_cast<uint64_t>(checked->span().data() - buffer->data());
  return Tensor(std::make_shared<const Tensor::Impl>(
      Tensor::Impl{impl_, std::move(buffer), offset, checked->layout()}));
}

Status Device::publish(std::string_view name, const dlpack::Tensor& source,
                       uint64_t dlpack_flags) const {
  STOKER_ASSIGN(const auto from, agent::StridedView::of(source, dlpack_flags));
  STOKER_TRY(synchronize());
  return impl_->memory->publish(name, from);
}

Result<Tensor> Device::attach(std::string_view name) const {
  STOKER_ASSIGN(const std::vector<Tensor> tensors, attach_all(std::array{std::string(name)}));
  return tensors[0];
}

Result<std::vector<Tensor>> Device::attach_all(std::span<const std::string> names) const {
  STOKER_ASSIGN(auto attached, impl_->memory->attach(names));
  std::vector<Tensor> tensors;
  tensors.reserve(attached.size());
  for (auto& [buffer, layout] : attached) {
    tensors.emplace_back(std::make_shared<const Tensor::Impl>(
        Tensor::Impl{impl_, std::move(buffer), 0, std::move(layout)}));
  }
  return tensors;
}

Status Device::unpublish(std::string_view name) const {
  rpc::Request<schema::AgentUnpublish> request;
  request->setName(agent::as_text(std::string(name)));
  STOKER_TRY(impl_->session->call<schema::AgentUnpublish>(request));
  return {};
}

Stream Device::default_stream() const {
  return Stream(std::make_shared<const Stream::Impl>(impl_, agent::kDefaultStream));
}

Result<Stream> Device::stream() const {
  STOKER_ASSIGN(const uint32_t index, impl_->submitter->acquire_stream());
  return Stream(std::make_shared<const Stream::Impl>(impl_, index));
}

Result<bool> Device::query() const { return impl_->drain(Submitter::Wait::kNo); }

Status Device::synchronize() const {
  STOKER_TRY(impl_->drain(Submitter::Wait::kYes));
  return {};
}

Status Device::hold() const {
  rpc::Request<schema::AgentHold> request;
  const auto held = impl_->session->ask<schema::AgentHold>(request);
  if (!held && held.error().code == Code::kCancelled) {
    std::ignore = release();
  }
  STOKER_TRY(held);
  return {};
}

Status Device::release() const {
  rpc::Request<schema::AgentRelease> request;
  STOKER_TRY(impl_->session->ask<schema::AgentRelease>(request));
  return {};
}

Result<MemoryStats> Device::memory_stats() const {
  impl_->submitter->retire();
  STOKER_ASSIGN(const auto reply, impl_->session->call<schema::AgentMemoryStats>());
  MemoryStats stats{.allocated_bytes = reply->getAllocatedBytes(),
                    .peak_allocated_bytes = reply->getPeakAllocatedBytes(),
                    .reserved_bytes = reply->getReservedBytes(),
                    .quota_bytes = reply->getQuotaBytes(),
                    .buffers = reply->getBuffers(),
                    .allocations = reply->getAllocations(),
                    .cache_hits = reply->getCacheHits(),
                    .history = {}};
  for (const auto record : reply->getHistory()) {
    stats.history.push_back({record.getAction(), record.getBytes(), record.getBuffer(),
                             record.getLabel(), Duration(record.getNanos())});
  }
  return stats;
}

Status Device::empty_cache() const {
  impl_->submitter->retire();
  return impl_->memory->empty_cache();
}

void Device::close() const {
  if (impl_->session->in_owning_process()) {
    impl_->session->close();
    impl_->submitter->abandon();
    impl_->memory->unmap_cached();
  }
}

}  // namespace stoker
