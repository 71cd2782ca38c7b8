#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "cache_service/tiers/tier.h"

namespace stoker::cache {

/// Passes new entries on to one tier, oldest first, on a thread that also watches for the tier to
/// come back. It queues only their addresses, in memory. Thread-safe.
class WriteBehind {
 public:
  WriteBehind(Tier& tier, StoreManager& store_manager);

  void add(const std::string& address, bool replace);
  bool has(const std::string& address) const;
  bool idle() const;
  /// Waits until nothing is left, or the tier is down.
  void flush(Deadline deadline);

 private:
  struct Queued {
    std::string address;
    bool replace = false;
  };

  void run(const std::stop_token& stop);
  /// Reads the front of the queue from the store. Returns how many of the queue that covers.
  std::size_t load(std::vector<TierEntry>& entries);
  Status send(std::span<TierEntry> entries);
  void retire(std::size_t count);

  Tier& tier_;
  StoreManager& store_manager_;
  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Queued> queue_;
  /// How often each address is in the queue.
  std::unordered_map<std::string, std::size_t> counts_;
  std::jthread thread_;
};

}  // namespace stoker::cache
