#pragma once

#include <cstdint>

#include "services/contracts/checkpoint/item.h"

namespace stoker::checkpoint {

/// Decides whether boxes cover a tensor exactly once, in constant space and in time linear in the
/// boxes, however they are arranged.
///
/// Give each coordinate of each axis a pseudo-random weight, and each element the product of its
/// coordinates' weights. The boxes tile the tensor just when their weights add up to the tensor's,
/// as polynomials in the weights. Evaluated modulo 2^61 - 1, two that differ agree with a chance
/// of about one in 2^55. Weights are differences of a hash, so a range of them sums at once.
class Tiling {
 public:
  enum class Verdict : uint8_t { kExact, kGap, kOverlap };

  /// `box` must lie within the tensor.
  void add(const Box& box);
  /// Judges the boxes added so far. If they have both a gap and an overlap, it may name either.
  [[nodiscard]] Verdict verdict(const Shape& shape) const;

 private:
  uint64_t weight_ = 0;
  uint64_t elements_ = 0;
};

}  // namespace stoker::checkpoint
