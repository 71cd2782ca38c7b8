// The supervisor's answers to the requests that make a model.
#include "device_agent/models/model_host.h"
#include "device_agent/supervisor/supervisor.h"

namespace stoker::agent {

using namespace schema;

Status Supervisor::open_model(Client& client, Call<AgentOpenModel> call) {
  STOKER_TRY(find_libtorch(settings_));
  const auto answer = [this, call] { call.finish(add_model(call)); };
  ManagedDevice& device = client.context->device();
  device.has_driver() ? answer() : device.executors().start_fork_server(answer);
  return {};
}

Supervisor::Reply<AgentOpenModel> Supervisor::add_model(Call<AgentOpenModel> call) {
  STOKER_ASSIGN(const Client* client, client_of(call.peer()));
  STOKER_ASSIGN(
      const uint64_t handle,
      client->context->add_model(rpc::view(call.request().getName()), models_folder(host_.home)));
  rpc::Call<AgentOpenModel>::Reply reply;
  reply->setHandle(handle);
  reply->setProcessor(describe_processor());
  return reply;
}

Status Supervisor::model_file(Client& client, Call<AgentModelFile> call) {
  const auto request = call.request();
  return client.context->append_to_model(request.getModel(), rpc::view(request.getName()),
                                         bytes_of(rpc::view(request.getData())));
}

Supervisor::Reply<AgentModelWeights> Supervisor::model_weights(Client& client,
                                                               Call<AgentModelWeights> call) {
  const auto names = call.request().getNames();
  if (names.size() > StoredModel::kMaxWeights) {
    return fail(Code::kInvalidArgument, "a model can have {} weights", StoredModel::kMaxWeights);
  }
  rpc::Call<AgentModelWeights>::Reply reply;
  auto segments = reply->initSegments(names.size());
  for (unsigned i = 0; i < names.size(); ++i) {
    STOKER_ASSIGN(const uint64_t segment,
                  client.context->attach_weights(call.request().getModel(), rpc::view(names[i])));
    segments.set(i, segment);
  }
  return reply;
}

}  // namespace stoker::agent
