#pragma once

#include <map>
#include <memory>
#include <string>

#include "device_agent/supervisor/managed_device.h"
#include "services/contracts/device/layout.h"

namespace stoker::agent {

/// The tensors that clients have published by name, for other clients to attach read-only. They
/// outlive the client that published them, but not the agent. A tensor counts against
/// `agent.published_limit` until it has lost both its name and its last reader.
///
/// Publishing takes two steps, `stage` and `commit`, so that nobody sees a half-written tensor. The
/// settings and the devices must outlive the store. Use it only on the event loop's thread.
class PublishedStore {
 public:
  static constexpr std::size_t kMaxEntries = 16384;
  static constexpr std::size_t kMaxNameLength = 512;

  struct Entry {
    ManagedDevice* device;
    std::string name;
    Layout layout;
    std::shared_ptr<const Memory> memory;
    /// A model's weights are staged in the same way. `commit` puts them in the device's
    /// `WeightStore` instead, and they do not count against `agent.published_limit`.
    bool is_weights = false;
  };
  /// The name of the device, and then that of the tensor.
  using Key = std::pair<std::string, std::string>;

  explicit PublishedStore(const AgentSettings& settings) : settings_(settings) {}

  /// Reserves memory for the client to fill. Dropping the entry cancels the publication.
  Result<Entry> stage(ManagedDevice& device, std::string_view name, Layout layout);
  /// Does the same for a model's weights, which are named by a digest in hex.
  static Result<Entry> stage_weights(ManagedDevice& device, std::string_view digest, Layout layout);
  /// Makes the entry visible, in place of any tensor with its name. Host memory is sealed first, so
  /// that it cannot be mapped for writing again.
  Status commit(Entry entry);
  /// `NotFound` if nothing has that name. The result is valid until the name is removed or
  /// replaced.
  Result<const Entry*> find(const ManagedDevice& device, std::string_view name) const;
  Status remove(const ManagedDevice& device, std::string_view name);

  const std::map<Key, Entry>& all() const { return entries_; }
  /// The memory that counts against the device's `agent.published_limit`.
  Bytes size_on(const ManagedDevice& device) { return budget_of(device)->used; }

 private:
  const std::shared_ptr<Budget>& budget_of(const ManagedDevice& device);

  const AgentSettings& settings_;
  std::map<const ManagedDevice*, std::shared_ptr<Budget>> budgets_;
  std::map<Key, Entry> entries_;
};

}  // namespace stoker::agent
