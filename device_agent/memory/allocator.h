#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>

#include "device_agent/memory/allocation_history.h"
#include "device_agent/memory/budget.h"
#include "device_agent/supervisor/handle.h"

namespace stoker::agent {

/// One client's memory. Small buffers share segments, so that thousands take few descriptors, and
/// a large one has its own. Freed segments are kept for reuse up to a limit. Not thread-safe.
class Allocator {
 public:
  struct Options {
    Bytes quota;
    Bytes cache_limit;
    /// Gives each buffer a segment of its own, at whose end it lies, and caches nothing.
    bool debug = false;
  };

  struct Buffer {
    uint64_t handle = 0;
    uint64_t segment = 0;
    uint64_t offset = 0;
    Bytes size;
    std::string label;

    /// `buffer 7 "weights" (4 KiB)`.
    std::string describe() const;
  };

  struct Segment {
    enum class Use : uint8_t { kShared, kWhole, kGuarded, kAttached };

    std::shared_ptr<const Memory> memory;
    Use use = Use::kShared;
    std::size_t buffers = 0;
    /// Offsets and lengths of what is free, with neighbours merged.
    std::map<uint64_t, uint64_t> gaps{};
    /// The latest buffer placed here.
    uint64_t occupant = 0;
  };

  struct Stats {
    Bytes allocated;
    Bytes peak_allocated;
    Bytes reserved;
    uint64_t allocations = 0;
    uint64_t cache_hits = 0;
  };

  Allocator(MemorySource& source, Options options, const Clock& clock)
      : source_(source), options_(options), history_(clock) {}

  /// `OutOfMemory`, with a summary of what takes the room, if emptying the cache does not help.
  Result<const Buffer*> allocate(Bytes size, std::string_view label);
  /// Makes a read-only buffer of published memory, which does not count against the quota.
  const Buffer& attach(std::shared_ptr<const Memory> memory, Bytes size, std::string_view label);
  Status free(uint64_t handle);
  void empty_cache() { shrink_cache_to({}); }

  /// Null if the handle is freed or foreign.
  const Buffer* find(uint64_t handle) const;
  const std::map<uint64_t, Segment>& segments() const { return segments_; }
  /// The segments that have gone since the last call.
  std::vector<uint64_t> take_released() { return std::exchange(released_, {}); }

  const Options& options() const { return options_; }
  const Stats& stats() const { return stats_; }
  std::size_t buffer_count() const { return buffers_.size(); }
  const AllocationHistory& history() const { return history_; }

 private:
  /// Whether its segment is shared, its length, the segment and its offset: best fit comes first.
  using Gap = std::tuple<bool, uint64_t, uint64_t, uint64_t>;

  std::optional<Gap> find_gap(uint64_t length) const;
  Result<Gap> reserve(uint64_t length);
  const Buffer& place(uint64_t segment, uint64_t offset, Bytes size, std::string_view label);
  void add_gap(uint64_t segment, uint64_t offset, uint64_t length);
  void remove_gap(uint64_t segment, uint64_t offset);
  void release(uint64_t segment);
  void shrink_cache_to(Bytes limit);
  Error out_of_memory(Bytes size, std::string_view label, const Error& cause);

  MemorySource& source_;
  const Options options_;
  HandleSource handles_;
  uint64_t last_segment_ = 0;
  std::map<uint64_t, Segment> segments_;
  std::unordered_map<uint64_t, Buffer> buffers_;
  std::set<Gap> gaps_;
  /// Segments with no buffer, longest unused first.
  std::deque<uint64_t> idle_;
  Bytes idle_size_;
  std::vector<uint64_t> released_;
  Stats stats_;
  AllocationHistory history_;
};

}  // namespace stoker::agent
