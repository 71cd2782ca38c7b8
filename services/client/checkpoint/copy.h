#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "services/contracts/checkpoint/item.h"

namespace stoker::checkpoint {

class Scatter;

/// One run of bytes to copy. The source and the destination must not overlap.
struct CopyTask {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  uint64_t size = 0;
  /// If this is set, the bytes are packed from the strided tensor that it describes, and not
  /// `from`.
  const Scatter* strided = nullptr;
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

  /// Describes the whole of a strided tensor that is only read, by `pack`.
  static Scatter of_source(const std::byte* from, const Shape& sizes, const Shape& strides,
                           uint32_t element_size);

  static bool intersect(const Box& piece, const Box& region);

  /// Whether it moves single elements. That goes faster the more bytes it is given at once.
  [[nodiscard]] bool rearranges() const;

  /// Copies the wanted elements out of `bytes`, which are the piece's bytes from `offset` on. They
  /// must hold whole elements.
  void take(uint64_t offset, std::span<const std::byte> bytes) const;
  /// Does the reverse of `take`: it fills `bytes` from the region.
  void pack(uint64_t offset, std::span<std::byte> bytes) const;

 private:
  enum class Direction : uint8_t { kToRegion, kToPiece };

  /// Strides and sizes are in bytes.
  struct Axis {
    int64_t count;
    int64_t piece_stride;
    int64_t region_stride;
    int64_t extent;  ///< From the first byte of one position in the piece to just past its last.
  };

  /// Copies what `bytes` has of a slice that starts at `at` in it, which may be before its start.
  void copy_part(Direction direction, size_t axis, int64_t at, std::byte* region,
                 std::span<std::byte> bytes) const;
  /// Copies `count` whole positions of an axis.
  void copy_whole(Direction direction, size_t axis, int64_t count, std::byte* piece,
                  std::byte* region) const;

  std::vector<Axis> axes_;  ///< Outermost first, without those folded into `run_`.
  int64_t run_;             ///< Bytes that are contiguous on both sides.
  int64_t start_ = 0;       ///< Where the first wanted byte is in the piece.
  std::byte* region_;
};

}  // namespace stoker::checkpoint
