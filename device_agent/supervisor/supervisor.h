#pragma once

#include <map>
#include <memory>
#include <optional>

#include "device_agent/memory/published_store.h"
#include "device_agent/remote/queue_proxy.h"
#include "device_agent/remote/segment_copier.h"
#include "device_agent/supervisor/client_context.h"
#include "device_agent/supervisor/device_catalog.h"
#include "device_agent/supervisor/hold_queue.h"

namespace stoker::agent {

/// Answers the requests of agent.capnp, and keeps each session's context. It registers itself with
/// the host's server and loop, and is used on the loop's thread only.
class Supervisor {
 public:
  Supervisor(const host::Context& host, const AgentSettings& settings, DeviceCatalog& catalog);

 private:
  struct Client {
    std::unique_ptr<ClientContext> context;
    std::unique_ptr<QueueProxy> proxy;
    std::optional<PublishedStore::Entry> staged{};
  };

  template <class Method>
  using Call = const rpc::Call<Method>&;
  template <class Method>
  using Reply = Result<typename rpc::Call<Method>::Reply>;

  /// Routes a method, for this host's clients and for keys that may run kernels.
  template <class Method, class Handler>
  void route(Handler handler);
  /// Routes a method that needs an open device.
  template <class Method, class Outcome>
  void serve(Outcome (Supervisor::*handler)(Client&, Call<Method>));
  /// The same for a handler that, if it succeeds, has arranged for the answer.
  template <class Method>
  void serve_later(Status (Supervisor::*handler)(Client&, Call<Method>));
  Result<Client*> client_of(const rpc::Peer& peer);

  Reply<schema::AgentList> list();
  Reply<schema::AgentOpen> open(Call<schema::AgentOpen> call);
  void close(rpc::SessionId session);
  Reply<schema::AgentAllocate> allocate(Client& client, Call<schema::AgentAllocate> call);
  Reply<schema::AgentFree> free(Client& client, Call<schema::AgentFree> call);
  Reply<schema::AgentMemoryStats> memory_stats(Client& client, Call<schema::AgentMemoryStats> call);
  Reply<schema::AgentAddKernel> add_kernel(Client& client, Call<schema::AgentAddKernel> call);
  Status open_model(Client& client, Call<schema::AgentOpenModel> call);
  Reply<schema::AgentOpenModel> add_model(Call<schema::AgentOpenModel> call);
  Status model_file(Client& client, Call<schema::AgentModelFile> call);
  Reply<schema::AgentModelWeights> model_weights(Client& client,
                                                 Call<schema::AgentModelWeights> call);
  Status start_stream(Client& client, Call<schema::AgentStartStream> call);
  Reply<schema::AgentRecover> recover(Client& client, Call<schema::AgentRecover> call);
  Reply<schema::AgentStage> stage(Client& client, Call<schema::AgentStage> call);
  Status publish(Client& client, Call<schema::AgentPublish> call);
  Reply<schema::AgentAttach> attach(Client& client, Call<schema::AgentAttach> call);
  Status unpublish(Client& client, Call<schema::AgentUnpublish> call);
  Status hold(Client& client, Call<schema::AgentHold> call);
  Status release(Client& client, Call<schema::AgentRelease> call);
  Status relay(Client& client, Call<schema::AgentRelay> call);
  Status write(Client& client, Call<schema::AgentWrite> call);
  Status read(Client& client, Call<schema::AgentRead> call);
  static Result<SegmentCopier::Segment> segment_of(const Client& client, uint64_t id);

  std::vector<ClientContext*> clients_on(const ManagedDevice& device) const;
  void describe(const ManagedDevice& device, schema::AgentDevice::Builder to) const;
  void advance_holds();
  void watch();
  void update_gauges();

  const host::Context host_;
  const AgentSettings& settings_;
  DeviceCatalog& catalog_;
  PublishedStore published_;
  std::map<rpc::SessionId, Client> clients_;
  std::map<const ManagedDevice*, HoldQueue> holds_;
  SegmentCopier copier_;
  bool watching_ = false;
  host::Counter& commands_;
  host::Counter& refused_allocations_;
};

}  // namespace stoker::agent
