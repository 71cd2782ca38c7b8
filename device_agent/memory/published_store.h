#pragma once

#include <map>
#include <memory>
#include <string>

#include "device_agent/supervisor/managed_device.h"
#include "services/contracts/device/layout.h"

namespace stoker::agent {

/// Tensors that belong to no client. Each counts against the cap until it has lost its name and
/// its last reader. They do not outlive the agent. For the loop's thread only.
class PublishedStore {
 public:
  static constexpr std::size_t kMaxEntries = 16384;
  static constexpr std::size_t kMaxNameLength = 512;

  struct Entry {
    ManagedDevice* device;
    std::string name;
    Layout layout;
    std::shared_ptr<const Memory> memory;
    /// Such an entry goes to the device's `WeightStore`, and counts only against its memory.
    bool is_weights = false;
  };
  /// The device's name, and the tensor's.
  using Key = std::pair<std::string, std::string>;

  explicit PublishedStore(const AgentSettings& settings) : settings_(settings) {}

  /// Reserves memory for a client to fill. Nobody else sees it before `commit`.
  Result<Entry> stage(ManagedDevice& device, std::string_view name, Layout layout);
  static Result<Entry> stage_weights(ManagedDevice& device, std::string_view digest, Layout layout);
  /// Makes host memory unwritable, and replaces whatever had the name.
  Status commit(Entry entry);
  Result<const Entry*> find(const ManagedDevice& device, std::string_view name) const;
  Status remove(const ManagedDevice& device, std::string_view name);

  const std::map<Key, Entry>& all() const { return entries_; }
  Bytes size_on(const ManagedDevice& device) { return budget_of(device)->used; }

 private:
  const std::shared_ptr<Budget>& budget_of(const ManagedDevice& device);

  const AgentSettings& settings_;
  std::map<const ManagedDevice*, std::shared_ptr<Budget>> budgets_;
  std::map<Key, Entry> entries_;
};

}  // namespace stoker::agent
