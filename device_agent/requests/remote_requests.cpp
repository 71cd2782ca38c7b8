// What stands in for shared memory when the client is on another host.
#include "device_agent/requests/routing.h"

namespace stoker::agent {
namespace {

/// Finds the memory that a request names. Segment 0 is the tensor that is staged for publishing.
Result<SegmentCopier::Segment> find_segment(const Client& client, uint64_t id) {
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

Status handle_relay(Supervisor& /*supervisor*/, Client& client,
                    const Call<schema::AgentRelay>& call) {
  return client.proxy->accept(call);
}

Status handle_write(Supervisor& supervisor, Client& client, const Call<schema::AgentWrite>& call) {
  STOKER_ASSIGN(const auto segment, find_segment(client, call.request().getRange().getSegment()));
  return supervisor.copier().write(segment, call);
}

Status handle_read(Supervisor& supervisor, Client& client, const Call<schema::AgentRead>& call) {
  STOKER_ASSIGN(const auto segment, find_segment(client, call.request().getRange().getSegment()));
  return supervisor.copier().read(segment, call);
}

}  // namespace

void route_remote_requests(Supervisor& supervisor) {
  route_deferred(supervisor, handle_relay);
  route_deferred(supervisor, handle_write);
  route_deferred(supervisor, handle_read);
}

}  // namespace stoker::agent
