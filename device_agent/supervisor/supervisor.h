#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "device_agent/memory/published_store.h"
#include "device_agent/remote/queue_proxy.h"
#include "device_agent/remote/segment_copier.h"
#include "device_agent/supervisor/client_context.h"
#include "device_agent/supervisor/device_catalog.h"
#include "device_agent/supervisor/hold_queue.h"

namespace stoker::agent {

/// A session that has a device open.
struct Client {
  std::unique_ptr<ClientContext> context;
  /// Operates the context's launch queue if the client is on another host.
  std::unique_ptr<QueueProxy> proxy;
  /// The tensor that the client is filling, between `AgentStage` and `AgentPublish`.
  std::optional<PublishedStore::Entry> staged{};
};

/// The state that the agent's requests share, and the periodic work on it: it enforces the clients'
/// timeouts, probes the devices and keeps the metrics. The handlers of the requests are in
/// requests/.
///
/// It registers callbacks with the host's loop and server, so it must live for as long as they run.
/// The settings and the catalog must outlive it. Use it only on the loop's thread.
class Supervisor {
 public:
  Supervisor(const host::Context& host, const AgentSettings& settings, DeviceCatalog& catalog);

  const host::Context& host() const { return host_; }
  const AgentSettings& settings() const { return settings_; }
  DeviceCatalog& catalog() { return catalog_; }
  PublishedStore& published() { return published_; }
  SegmentCopier& copier() { return copier_; }

  /// Starts watching a session's newly opened device. The session must not have one already.
  void add_client(rpc::SessionId session, std::unique_ptr<ClientContext> context);
  /// Ends the session's executor and frees all that it holds. Does nothing if it has no device.
  void remove_client(rpc::SessionId session);
  /// The result is valid until the client is removed. `DeviceLost` if the session has no device.
  Result<Client*> find_client(rpc::SessionId session);
  std::size_t client_count() const { return clients_.size(); }
  std::vector<ClientContext*> clients_on(const ManagedDevice& device) const;

  /// The requests to have `device` alone. Call `advance_holds` after changing them.
  HoldQueue& holds_on(const ManagedDevice& device) { return holds_[&device]; }
  void advance_holds();

  /// Enforces the client's timeouts, and counts the commands that it has completed.
  void watch(ClientContext& client);
  void count_refused_allocation() { refused_allocations_.Increment(); }

 private:
  /// Repeats itself for as long as there is a client, so that an idle agent does not wake for it.
  void watch_all();
  void probe_devices();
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
