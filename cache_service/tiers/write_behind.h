#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "cache_service/tiers/tier.h"

namespace stoker::cache {

/// Copies new entries to one tier, oldest first, on a thread of its own. The same thread probes the
/// tier, and so notices when it comes back. Thread-safe.
///
/// Delivery is best effort. The queue holds only addresses and is in memory, so a crash loses it.
/// An entry is also dropped if the queue is full, if it is too large, or if the tier keeps refusing
/// it.
class WriteBehind {
 public:
  /// Both arguments must outlive this object.
  WriteBehind(Tier& tier, StoreManager& store_manager);

  /// Queues an entry. With `replace`, it overwrites any value that the tier has for the key.
  void add(const std::string& address, bool replace);
  /// Whether the entry is queued or being sent.
  bool has(const std::string& address) const;
  /// Whether there is nothing to do now, because the queue is empty or the tier is down.
  bool idle() const;
  /// Waits until `idle`, or until the deadline.
  void flush(Deadline deadline);

 private:
  struct Queued {
    std::string address;
    bool replace = false;
  };

  void run(const std::stop_token& stop);
  /// Reads the next batch from the store into `entries`. Returns how many of the queue's items the
  /// batch covers, which includes those that could not be read.
  std::size_t load(std::vector<TierEntry>& entries);
  Status send(std::span<TierEntry> entries);
  /// Removes that many items from the front of the queue.
  void retire(std::size_t count);

  Tier& tier_;
  StoreManager& store_manager_;
  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Queued> queue_;
  /// How many times each address is in the queue.
  std::unordered_map<std::string, std::size_t> counts_;
  std::jthread thread_;
};

}  // namespace stoker::cache
