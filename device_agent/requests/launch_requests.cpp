// What launches need from the supervisor: a kernel and a stream beforehand, and a new executor
// after a fault. The launches themselves go through shared memory, as launch_queue.h describes.
#include "device_agent/requests/routing.h"

namespace stoker::agent {
namespace {

Result<Reply<schema::AgentAddKernel>> handle_add_kernel(Supervisor& /*supervisor*/, Client& client,
                                                        const Call<schema::AgentAddKernel>& call) {
  STOKER_ASSIGN(const uint64_t handle, client.context->add_kernel(call.request()));
  Reply<schema::AgentAddKernel> reply;
  reply->setHandle(handle);
  return reply;
}

Status handle_start_stream(Supervisor& /*supervisor*/, Client& client,
                           const Call<schema::AgentStartStream>& call) {
  return client.context->start_stream(call.request().getIndex());
}

Result<Reply<schema::AgentRecover>> handle_recover(Supervisor& supervisor, Client& client,
                                                   const Call<schema::AgentRecover>& /*call*/) {
  // Count the commands that did complete, before recovery marks the discarded ones as done too.
  supervisor.watch(*client.context);
  const Error fault = client.context->recover();
  Reply<schema::AgentRecover> reply;
  reply->setCode(static_cast<uint16_t>(fault.code));
  reply->setMessage(fault.message);
  const ClientContext::CrashSite site = client.context->take_crash_site();
  reply->setBinary(rpc::data(site.binary));
  reply->setFrames({site.frames.data(), site.frames.size()});
  return reply;
}

}  // namespace

void route_launch_requests(Supervisor& supervisor) {
  route(supervisor, handle_add_kernel);
  route(supervisor, handle_start_stream);
  route(supervisor, handle_recover);
}

}  // namespace stoker::agent
