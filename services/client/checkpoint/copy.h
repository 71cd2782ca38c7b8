#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "services/contracts/checkpoint/item.h"

namespace stoker::checkpoint {

/// One run of bytes to copy. The source and the destination must not overlap.
struct CopyTask {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  uint64_t size = 0;
};

/// Copies every task, sharing the bytes evenly among `threads`, or among a suitable number if that
/// is 0. Returns the CRC-32 of what each task wrote. That costs little during the copy, and spares
/// the stager a second pass through memory.
std::vector<uint32_t> copy_all(std::span<const CopyTask> tasks, unsigned threads);

/// The CRC-32 of each task's source, read on as many threads as a copy would be. `to` is not used.
std::vector<uint32_t> checksum_all(std::span<const CopyTask> tasks);

/// Packs a strided tensor in row-major order. Strides are in elements.
void gather(std::byte* to, const std::byte* from, const Shape& sizes, const Shape& strides,
            uint32_t element_size);

/// Copies what a dense stored piece has in common with a strided region of the same tensor, from
/// the piece's bytes as they stream past in any order. Immutable.
class Scatter {
 public:
  /// `to` is the first element of `region`, and `strides` are its strides in elements.
  Scatter(const Box& piece, const Box& region, std::byte* to, const Shape& strides,
          uint32_t element_size);

  static bool intersect(const Box& piece, const Box& region);

  /// Copies the wanted elements out of `bytes`, which are the piece's bytes from `offset` on. They
  /// must hold whole elements.
  void take(uint64_t offset, std::span<const std::byte> bytes) const;

 private:
  struct Axis {
    int64_t count;
    int64_t from_stride;  ///< In bytes, like the next.
    int64_t to_stride;
  };

  void take_axis(size_t axis, int64_t from, std::byte* to, std::span<const std::byte> bytes) const;

  std::vector<Axis> axes_;  ///< Outermost first, without those folded into `run_`.
  int64_t run_;             ///< Bytes that are contiguous on both sides.
  int64_t from_ = 0;
  std::byte* to_;
};

}  // namespace stoker::checkpoint
