// Loading a model: the client opens an empty one, uploads its files, and gives it weights. Calls of
// the model then go through the launch queue, as model_frame.h describes.
#include "device_agent/models/model_host.h"
#include "device_agent/requests/routing.h"

namespace stoker::agent {
namespace {

Status handle_open_model(Supervisor& supervisor, Client& client,
                         const Call<schema::AgentOpenModel>& call) {
  ManagedDevice& device = client.context->device();
  const bool is_onnx = call.request().getIsOnnx();
  if (const auto runtime = (is_onnx ? find_onnxruntime : find_libtorch)(supervisor.settings());
      !runtime) {
    // The user may now install it, which an executor that was started earlier could not read.
    device.executors().drop_spare();
    return runtime.error();
  }
  const auto open = [&supervisor, call, is_onnx]() -> Result<Reply<schema::AgentOpenModel>> {
    // The session may have ended while the fork server was starting.
    STOKER_ASSIGN(const Client* owner, supervisor.find_client(call.peer().session));
    STOKER_ASSIGN(const uint64_t handle,
                  owner->context->add_model(rpc::view(call.request().getName()),
                                            models_folder(supervisor.host().home), !is_onnx));
    Reply<schema::AgentOpenModel> reply;
    reply->setHandle(handle);
    reply->setProcessor(describe_processor());
    return reply;
  };
  if (is_onnx || device.has_driver()) {
    // A driver does not survive a fork, so the client's executor loads libtorch for itself. It does
    // the same with ONNX Runtime, which is quick to load.
    call.finish(open());
  } else {
    device.executors().start_fork_server([call, open] { call.finish(open()); });
  }
  return {};
}

Status handle_model_file(Supervisor& /*supervisor*/, Client& client,
                         const Call<schema::AgentModelFile>& call) {
  const auto request = call.request();
  return client.context->append_to_model(request.getModel(), rpc::view(request.getName()),
                                         bytes_of(rpc::view(request.getData())));
}

Result<Reply<schema::AgentModelWeights>> handle_model_weights(
    Supervisor& /*supervisor*/, Client& client, const Call<schema::AgentModelWeights>& call) {
  const auto names = call.request().getNames();
  if (names.size() > StoredModel::kMaxWeights) {
    return fail(Code::kInvalidArgument, "a model can have {} weights", StoredModel::kMaxWeights);
  }
  Reply<schema::AgentModelWeights> reply;
  auto segments = reply->initSegments(names.size());
  for (unsigned i = 0; i < names.size(); ++i) {
    STOKER_ASSIGN(const uint64_t segment,
                  client.context->attach_weights(call.request().getModel(), rpc::view(names[i])));
    segments.set(i, segment);
  }
  return reply;
}

}  // namespace

void route_model_requests(Supervisor& supervisor) {
  route_deferred(supervisor, handle_open_model);
  route(supervisor, handle_model_file);
  route(supervisor, handle_model_weights);
}

}  // namespace stoker::agent
