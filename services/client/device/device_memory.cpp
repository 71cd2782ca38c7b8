#include "services/client/device/device_memory.h"

#include "services/contracts/device/wire_layout.h"

namespace stoker::agent {

Result<std::shared_ptr<const Buffer>> DeviceMemory::allocate(uint64_t bytes,
                                                             std::string_view label) {
  rpc::Request<schema::AgentAllocate> request;
  request->setBytes(bytes);
  request->setLabel(std::string(label));
  STOKER_ASSIGN(const auto reply, session_->call<schema::AgentAllocate>(request));
  unmap(reply->getReleasedSegments());
  return adopt(reply->getBuffer(), session_->take_descriptor(reply), bytes, false);
}

Result<std::vector<Attached>> DeviceMemory::attach(std::span<const std::string> names) {
  std::vector<Attached> attached;
  while (attached.size() < names.size()) {
    rpc::Request<schema::AgentAttach> request;
    auto batch = request->initNames(std::min(names.size() - attached.size(), rpc::kMaxDescriptors));
    for (unsigned i = 0; i < batch.size(); ++i) {
      batch.set(i, as_text(names[attached.size() + i]));
    }
    STOKER_ASSIGN(const auto reply, session_->call<schema::AgentAttach>(request));
    const auto tensors = reply->getTensors();
    if (tensors.size() != batch.size()) {
      return fail(Code::kInternal, "the agent attached {} of {} tensors", tensors.size(),
                  batch.size());
    }
    const auto segments = session_->take_descriptors(reply, batch.size());
    // Adopt every buffer even after a failure, since only an adopted buffer is freed.
    Status outcome;
    for (unsigned i = 0; i < batch.size(); ++i) {
      const Result<Layout> layout = read_layout(tensors[i].getLayout());
      const auto buffer =
          adopt(tensors[i].getBuffer(), segments[i], layout ? layout->bytes : 0, true);
      if (layout && buffer) {
        attached.push_back({*buffer, *layout});
      } else {
        outcome = layout ? buffer.error() : layout.error();
      }
    }
    STOKER_TRY(outcome);
  }
  return attached;
}

Status DeviceMemory::publish(std::string_view name, const StridedView& source, Published as) {
  STOKER_TRY(session_->check());
  const std::scoped_lock lock(publishing_);
  rpc::Request<schema::AgentStage> request;
  request->setName(as_text(std::string(name)));
  request->setWeights(as == Published::kWeights);
  write_layout(source.layout(), request->initLayout());
  STOKER_ASSIGN(const auto staged, session_->call<schema::AgentStage>(request));
  {
    STOKER_ASSIGN(const Fd segment, session_->take_descriptor(staged));
    STOKER_ASSIGN(const Mapping mapping, port_->map(0, segment, staged->getSegmentBytes(), false));
    STOKER_TRY(port_->write(source, mapping.get()));
  }
  STOKER_TRY(session_->call<schema::AgentPublish>());
  return {};
}

std::shared_ptr<const Buffer> DeviceMemory::find(ByteView range) {
  std::shared_ptr<const Buffer> buffer;
  {
    const std::scoped_lock lock(mutex_);
    if (const auto after = buffers_.upper_bound(range.data()); after != buffers_.begin()) {
      buffer = std::prev(after)->second.lock();
    }
  }
  return buffer && std::less_equal<const std::byte*>{}(range.data() + range.size(),
                                                       buffer->data() + buffer->bytes)
             ? buffer
             : nullptr;
}

Status DeviceMemory::empty_cache() {
  rpc::Request<schema::AgentFree> request;
  request->setEmptyCache(true);
  return free(request);
}

void DeviceMemory::unmap_cached() {
  const std::scoped_lock lock(mutex_);
  segments_.clear();
}

Result<std::shared_ptr<const Buffer>> DeviceMemory::adopt(schema::AgentBuffer::Reader placed,
                                                          const Result<Fd>& segment, uint64_t bytes,
                                                          bool read_only) {
  // Take ownership before mapping, so that the buffer is freed if the mapping fails.
  std::shared_ptr<Buffer> buffer(
      new Buffer{placed.getHandle(), placed.getSegment(), placed.getOffset(), bytes, read_only, {}},
      [self = shared_from_this()](const Buffer* dying) {
        self->free(*dying);
        delete dying;
      });
  STOKER_TRY(segment);
  const std::scoped_lock lock(mutex_);
  Mapping& mapping = segments_[buffer->segment];
  if (!mapping) {
    STOKER_ASSIGN(mapping,
                  port_->map(buffer->segment, *segment, placed.getSegmentBytes(), read_only));
  }
  buffer->mapping = mapping;
  buffers_[buffer->data()] = buffer;
  return buffer;
}

void DeviceMemory::free(const Buffer& buffer) {
  if (buffer.mapping && session_->in_owning_process()) {
    const std::scoped_lock lock(mutex_);
    buffers_.erase(buffer.data());
  }
  rpc::Request<schema::AgentFree> request;
  request->initBuffers(1).set(0, buffer.handle);
  std::ignore = free(request);
}

Status DeviceMemory::free(rpc::Request<schema::AgentFree>& request) {
  STOKER_ASSIGN(const auto reply, session_->call<schema::AgentFree>(request));
  unmap(reply->getReleasedSegments());
  return {};
}

void DeviceMemory::unmap(capnp::List<uint64_t>::Reader segments) {
  const std::scoped_lock lock(mutex_);
  for (const uint64_t segment : segments) {
    segments_.erase(segment);
  }
}

}  // namespace stoker::agent
