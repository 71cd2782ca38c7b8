#include "device_agent/executor/resource_table.h"

namespace stoker::agent {

template <class Map>
typename Map::mapped_type& ResourceTable::await(Map& map, uint64_t id) {
  std::unique_lock lock(mutex_);
  auto found = map.end();
  added_.wait(lock, [&] { return (found = map.find(id)) != map.end(); });
  return found->second;
}

Status ResourceTable::add_segment(const ControlMessage& message, const Fd& memory) {
  Segment segment{.bytes = message.bytes,
                  .guarded = message.guarded != 0,
                  .guarded_offset = message.guarded_offset,
                  .guarded_bytes = message.guarded_bytes};
  STOKER_TRY(invoke(backend_.import_memory, device_, memory.get(), message.bytes,
                    static_cast<int>(message.read_only), &segment.memory, &segment.address));
  const std::scoped_lock lock(mutex_);
  segments_.emplace(message.id, segment);
  added_.notify_all();
  return {};
}

void ResourceTable::drop_segment(uint64_t id) {
  std::unique_lock lock(mutex_);
  const auto dropped = segments_.extract(id);
  lock.unlock();
  if (dropped) {
    backend_.release_memory(device_, dropped.mapped().memory);
  }
}

void ResourceTable::add_kernel(const ControlMessage& message, Fd binary) {
  const std::scoped_lock lock(mutex_);
  Kernel& added = kernels_[message.id];
  added.message = message;
  added.binary = std::move(binary);
  added_.notify_all();
}

void ResourceTable::drop_kernel(uint64_t id) {
  std::unique_lock lock(mutex_);
  const auto dropped = kernels_.extract(id);
  lock.unlock();
  if (dropped && dropped.mapped().loaded != nullptr) {
    backend_.unload_kernel(device_, dropped.mapped().loaded);
  }
}

const ResourceTable::Segment& ResourceTable::segment(uint64_t id) { return await(segments_, id); }

const ResourceTable::Segment* ResourceTable::find_segment(uint64_t id) {
  const std::scoped_lock lock(mutex_);
  const auto found = segments_.find(id);
  return found != segments_.end() ? &found->second : nullptr;
}

bool ResourceTable::is_loaded(uint64_t id) {
  const std::scoped_lock lock(mutex_);
  const auto found = kernels_.find(id);
  if (found == kernels_.end()) {
    return false;
  }
  const std::unique_lock idle(found->second.loading, std::try_to_lock);
  return idle && found->second.loaded != nullptr;
}

Result<StokerKernel*> ResourceTable::kernel(uint64_t id) {
  Kernel& found = await(kernels_, id);
  const std::scoped_lock lock(found.loading);
  if (found.loaded == nullptr) {
    const StokerKernelSource source{.struct_size = sizeof source,
                                    .binary_fd = found.binary.get(),
                                    .binary_size = found.message.bytes,
                                    .entry = found.message.entry.data(),
                                    .parameters = found.message.parameters.data(),
                                    .parameter_count = found.message.parameter_count};
    STOKER_TRY(invoke(backend_.load_kernel, device_, &source, &found.loaded));
    found.binary.reset();
  }
  return found.loaded;
}

}  // namespace stoker::agent
