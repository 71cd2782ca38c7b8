#include "services/client/device/handles.h"

namespace stoker {
namespace {

using agent::Submitter;

Result<std::shared_ptr<const uint32_t>> take_event_index(const Device::Impl& device) {
  STOKER_TRY(device.session->check());
  auto& indices = *device.event_indices;
  const std::scoped_lock lock(indices.mutex);
  if (indices.free.empty()) {
    if (indices.used == agent::kMaxEvents) {
      return fail(Code::kOverloaded, "a device has at most {} events at a time; drop some",
                  agent::kMaxEvents);
    }
    indices.free.push_back(indices.used++);
  }
  const auto give_back = [pool = device.event_indices,
                          session = device.session](const uint32_t* index) {
    if (session->in_owning_process()) {
      const std::scoped_lock returning(pool->mutex);
      pool->free.push_back(*index);
    }
    delete index;
  };
  std::shared_ptr<const uint32_t> index(new uint32_t(indices.free.back()), give_back);
  indices.free.pop_back();
  return index;
}

}  // namespace

Error agent::wrong_device_error(std::string_view what) {
  return fail(Code::kInvalidArgument,
              "{} belongs to another device, or to another opening of this one", what);
}

Result<uint32_t> agent::stream_index(const Device::Impl& device,
                                     const std::optional<Stream>& stream) {
  if (!stream) {
    return kDefaultStream;
  }
  if (stream->impl()->device.get() != &device) {
    return wrong_device_error("the stream");
  }
  return stream->impl()->index;
}

Result<Event> Stream::record() const {
  // A completed command keeps its event index until it is retired, so free those indices first.
  impl_->device->submitter->retire();
  STOKER_ASSIGN(auto index, take_event_index(*impl_->device));
  agent::QueuedCommand command{.operation = agent::Operation::kRecord};
  command.target = *index;
  STOKER_ASSIGN(auto position, impl_->device->submitter->submit(impl_->index, command, {index}));
  return Event(std::make_shared<const Event::Impl>(
      Event::Impl{impl_->device, std::move(position), std::move(index)}));
}

Status Stream::wait(const Event& event) const {
  if (event.impl()->device != impl_->device) {
    return agent::wrong_device_error("the event");
  }
  STOKER_TRY(impl_->device->submitter->order_after(impl_->index, event.impl()->position));
  STOKER_TRY(event.query());
  return {};
}

Result<bool> Stream::query() const {
  return impl_->device->submitter->drain(impl_->index, impl_->index + 1, Submitter::Wait::kNo);
}

Status Stream::synchronize() const {
  STOKER_TRY(
      impl_->device->submitter->drain(impl_->index, impl_->index + 1, Submitter::Wait::kYes));
  return {};
}

Result<bool> Event::query() const {
  return impl_->device->submitter->reach(impl_->position, Submitter::Wait::kNo);
}

Status Event::synchronize() const {
  STOKER_TRY(impl_->device->submitter->reach(impl_->position, Submitter::Wait::kYes));
  return {};
}

Result<std::chrono::nanoseconds> Event::elapsed_since(const Event& start) const {
  if (start.impl_->device != impl_->device) {
    return agent::wrong_device_error("the event");
  }
  STOKER_TRY(start.synchronize());
  STOKER_TRY(synchronize());
  const auto& times = impl_->device->submitter->queue().event_nanoseconds;
  return std::chrono::nanoseconds(times[*impl_->index] - times[*start.impl_->index]);
}

}  // namespace stoker
