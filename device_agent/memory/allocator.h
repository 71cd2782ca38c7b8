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

/// Allocates one client's device memory.
///
/// A *segment* is one allocation of the back end, which other processes map by its descriptor. A
/// *buffer* is the part of a segment that holds one tensor. Small buffers share segments, so that
/// thousands of them take few descriptors, and a large buffer has a segment of its own. Segments
/// that become empty are cached for reuse, up to a limit.
///
/// The source and the clock must outlive the allocator. Not thread-safe.
class Allocator {
 public:
  struct Options {
    /// The most that the client's segments may take together, cached ones included.
    Bytes quota;
    /// The most that empty segments may take before the oldest is released.
    Bytes cache_limit;
    /// Places each buffer at the end of a segment of its own, so that an overrun soon reaches
    /// unmapped addresses, and caches nothing.
    bool debug = false;
  };

  struct Buffer {
    uint64_t handle = 0;
    /// A key of `segments()`.
    uint64_t segment = 0;
    /// Bytes from the start of the segment.
    uint64_t offset = 0;
    Bytes size;
    std::string label;

    /// Names the buffer for an error message, as in `buffer 7 "weights" (4 KiB)`.
    std::string describe() const;
  };

  struct Segment {
    /// A segment is shared by small buffers, is wholly one large buffer's, holds one buffer in
    /// debug mode, or is read-only memory that came from `attach`.
    enum class Use : uint8_t { kShared, kWhole, kGuarded, kAttached };

    std::shared_ptr<const Memory> memory;
    Use use = Use::kShared;
    /// How many buffers lie in the segment.
    std::size_t buffers = 0;
    /// The free ranges, as lengths by offset. Adjacent ranges are merged.
    std::map<uint64_t, uint64_t> gaps{};
    /// The handle of the buffer that was placed here last. In debug mode it is the only one.
    uint64_t occupant = 0;
  };

  struct Stats {
    /// The sum of the live buffers' sizes. Attached buffers are not counted.
    Bytes allocated;
    Bytes peak_allocated;
    /// The sum of the segments' sizes. The quota applies to this.
    Bytes reserved;
    uint64_t allocations = 0;
    /// The allocations that needed no new segment.
    uint64_t cache_hits = 0;
  };

  Allocator(MemorySource& source, Options options, const Clock& clock)
      : source_(source), options_(options), history_(clock) {}

  /// Returns a buffer with undefined contents, which is valid until it is freed. If there is no
  /// room even after the cache is emptied, the `OutOfMemory` error lists the largest buffers.
  Result<const Buffer*> allocate(Bytes size, std::string_view label);
  /// Makes a read-only buffer of memory that clients share, such as a published tensor. It does not
  /// count against the quota.
  const Buffer& attach(std::shared_ptr<const Memory> memory, Bytes size, std::string_view label);
  /// `InvalidArgument` if the buffer has been freed already, or is another client's.
  Status free(uint64_t handle);
  void empty_cache() { shrink_cache_to({}); }

  /// Returns null if the buffer has been freed, or is another client's.
  const Buffer* find(uint64_t handle) const;
  /// The segments by id. Ids start at 1, only grow, and are never reused.
  const std::map<uint64_t, Segment>& segments() const { return segments_; }
  /// Returns the ids of the segments that were released since the last call, so that the caller can
  /// tell the processes that map them.
  std::vector<uint64_t> take_released() { return std::exchange(released_, {}); }

  const Options& options() const { return options_; }
  const Stats& stats() const { return stats_; }
  std::size_t buffer_count() const { return buffers_.size(); }
  const AllocationHistory& history() const { return history_; }

 private:
  /// A free range: whether its segment is shared, its length, the segment's id, and its offset. The
  /// fields are in this order so that `lower_bound` finds the best fit.
  using Gap = std::tuple<bool, uint64_t, uint64_t, uint64_t>;

  std::optional<Gap> find_gap(uint64_t length) const;
  /// Adds a segment with room for `length` bytes, and returns all of it as one gap.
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
  /// The cache: the ids of the empty segments, with the longest unused first.
  std::deque<uint64_t> idle_;
  Bytes idle_size_;
  std::vector<uint64_t> released_;
  Stats stats_;
  AllocationHistory history_;
};

}  // namespace stoker::agent
