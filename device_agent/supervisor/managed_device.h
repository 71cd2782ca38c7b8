#pragma once

#include <string>

#include "device_agent/agent_settings.h"
#include "device_agent/backends/backend.h"
#include "device_agent/memory/budget.h"
#include "device_agent/models/weight_store.h"
#include "device_agent/supervisor/device_probe.h"
#include "device_agent/supervisor/executor_pool.h"
#include "services/host/service.h"

namespace stoker::agent {

/// One device as the supervisor sees it: its memory budget, its executors, its models' weights and
/// its health. The settings, the back end and the host's objects must outlive it. Use it only on
/// the event loop's thread.
class ManagedDevice final : public MemorySource {
 public:
  /// Probes the device, and starts out lost if that fails. `source` is what `load_backend` was
  /// given, so that executors can load the same back end.
  ManagedDevice(const host::Context& host, const AgentSettings& settings,
                const StokerBackend& backend, std::string source, uint32_t ordinal);

  /// A name such as "cuda:0", in the agent's own numbering.
  const std::string& name() const { return name_; }
  /// The description from the last successful probe.
  const StokerDeviceInfo& info() const { return info_; }
  std::string uuid() const;
  bool has_driver() const { return (backend_.flags & STOKER_BACKEND_HAS_DRIVER) != 0; }
  ExecutorPool& executors() { return executors_; }
  WeightStore& weights() { return weights_; }
  /// The memory that all clients together may take, and have taken.
  const Budget& budget() const { return *budget_; }

  Bytes round_up(Bytes size) const override;
  Result<std::shared_ptr<Memory>> reserve(Bytes size) override;

  /// Asks the back end whether the device works now, and returns the updated `health`. If the
  /// driver is slow to answer, the last known health stands.
  Status probe();
  /// Keeps `health` up to date without waiting for a driver. Call it at regular intervals.
  void probe_in_background();
  /// It is `DeviceLost` if the last probe failed.
  const Status& health() const { return health_; }
  /// Applies changed settings. Executors that are in use keep the old ones.
  void reload();

  /// Records the loss of an executor, for the metrics and `stoker devices`.
  void count_fault(const Error& fault);
  uint64_t faults() const { return faults_; }
  const std::string& last_fault() const { return last_fault_; }

 private:
  void record(const std::optional<DeviceProbe::Answer>& answer);
  Command executor_command() const;

  const AgentSettings& settings_;
  const StokerBackend& backend_;
  const std::string source_;
  const uint32_t ordinal_;
  const std::string name_;
  const Path models_folder_;
  DeviceProbe probe_;
  StokerDeviceInfo info_{};
  std::shared_ptr<Budget> budget_ = std::make_shared<Budget>();
  WeightStore weights_;
  ExecutorPool executors_;
  Status health_;
  uint64_t faults_ = 0;
  std::string last_fault_;
  host::Gauge& healthy_;
  std::map<Code, host::Counter*> fault_counters_;
};

}  // namespace stoker::agent
