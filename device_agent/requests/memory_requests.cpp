// A client's own memory, and the tensors that clients publish for one another.
#include "device_agent/requests/routing.h"
#include "services/contracts/device/wire_layout.h"

namespace stoker::agent {
namespace {

void write_buffer(const ClientContext& context, const Allocator::Buffer& buffer,
                  schema::AgentBuffer::Builder to) {
  to.setHandle(buffer.handle);
  to.setSegment(buffer.segment);
  to.setSegmentBytes(context.allocator().segments().at(buffer.segment).memory->size.count);
  to.setOffset(buffer.offset);
}

Result<Reply<schema::AgentAllocate>> handle_allocate(Supervisor& supervisor, Client& client,
                                                     const Call<schema::AgentAllocate>& call) {
  const auto buffer =
      client.context->allocate({call.request().getBytes()}, rpc::view(call.request().getLabel()));
  if (!buffer) {
    if (buffer.error().code == Code::kOutOfMemory) {
      supervisor.count_refused_allocation();
    }
    return buffer.error();
  }
  Reply<schema::AgentAllocate> reply;
  const Memory& memory = *client.context->allocator().segments().at((*buffer)->segment).memory;
  if (const Status copied = attach_descriptor(call.peer(), reply, memory.descriptor.get());
      !copied) {
    // The client will never learn the handle, so it could not free the buffer.
    std::ignore = client.context->free_buffer((*buffer)->handle);
    return copied.error();
  }
  write_buffer(*client.context, **buffer, reply->initBuffer());
  reply->setReleasedSegments(to_array_ptr(client.context->take_released()));
  return reply;
}

/// Frees kernels and models as well as buffers.
Result<Reply<schema::AgentFree>> handle_free(Supervisor& /*supervisor*/, Client& client,
                                             const Call<schema::AgentFree>& call) {
  for (const uint64_t handle : call.request().getBuffers()) {
    STOKER_TRY(client.context->free_buffer(handle));
  }
  for (const uint64_t handle : call.request().getKernels()) {
    STOKER_TRY(client.context->free_kernel(handle));
  }
  if (call.request().getEmptyCache()) {
    client.context->empty_cache();
  }
  Reply<schema::AgentFree> reply;
  reply->setReleasedSegments(to_array_ptr(client.context->take_released()));
  return reply;
}

Result<Reply<schema::AgentMemoryStats>> handle_memory_stats(
    Supervisor& /*supervisor*/, Client& client, const Call<schema::AgentMemoryStats>& /*call*/) {
  const Allocator& allocator = client.context->allocator();
  Reply<schema::AgentMemoryStats> reply;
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

Result<Reply<schema::AgentStage>> handle_stage(Supervisor& supervisor, Client& client,
                                               const Call<schema::AgentStage>& call) {
  // Give up any earlier staged memory first, since the new tensor may need its room.
  client.staged.reset();
  STOKER_ASSIGN(Layout layout, read_layout(call.request().getLayout()));
  ManagedDevice& device = client.context->device();
  const std::string_view name = rpc::view(call.request().getName());
  STOKER_ASSIGN(client.staged, call.request().getWeights()
                                   ? PublishedStore::stage_weights(device, name, std::move(layout))
                                   : supervisor.published().stage(device, name, std::move(layout)));
  Reply<schema::AgentStage> reply;
  reply->setSegmentBytes(client.staged->memory->size.count);
  STOKER_TRY(attach_descriptor(call.peer(), reply, client.staged->memory->descriptor.get()));
  return reply;
}

Status handle_publish(Supervisor& supervisor, Client& client,
                      const Call<schema::AgentPublish>& /*call*/) {
  if (!client.staged) {
    return fail(Code::kInvalidArgument, "nothing has been staged for publishing");
  }
  return supervisor.published().commit(*std::exchange(client.staged, std::nullopt));
}

Result<Reply<schema::AgentAttach>> handle_attach(Supervisor& supervisor, Client& client,
                                                 const Call<schema::AgentAttach>& call) {
  const auto names = call.request().getNames();
  if (names.size() > rpc::kMaxDescriptors) {
    return fail(Code::kInvalidArgument, "a request can attach {} tensors", rpc::kMaxDescriptors);
  }
  Reply<schema::AgentAttach> reply;
  // Do all that can fail before attaching anything, so that a failure leaves no buffer behind.
  std::vector<const PublishedStore::Entry*> entries;
  for (const auto name : names) {
    STOKER_ASSIGN(entries.emplace_back(),
                  supervisor.published().find(client.context->device(), rpc::view(name)));
    STOKER_TRY(attach_descriptor(call.peer(), reply, entries.back()->memory->descriptor.get()));
  }
  auto tensors = reply->initTensors(names.size());
  for (unsigned i = 0; const PublishedStore::Entry* entry : entries) {
    const auto& buffer = client.context->attach(entry->memory, {entry->layout.bytes}, entry->name);
    write_buffer(*client.context, buffer, tensors[i].initBuffer());
    write_layout(entry->layout, tensors[i++].initLayout());
  }
  return reply;
}

Status handle_unpublish(Supervisor& supervisor, Client& client,
                        const Call<schema::AgentUnpublish>& call) {
  return supervisor.published().remove(client.context->device(),
                                       rpc::view(call.request().getName()));
}

}  // namespace

void route_memory_requests(Supervisor& supervisor) {
  route(supervisor, handle_allocate);
  route(supervisor, handle_free);
  route(supervisor, handle_memory_stats);
  route(supervisor, handle_stage);
  route(supervisor, handle_publish);
  route(supervisor, handle_attach);
  route(supervisor, handle_unpublish);
}

}  // namespace stoker::agent
