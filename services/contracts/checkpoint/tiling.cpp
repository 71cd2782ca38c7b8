#include "services/contracts/checkpoint/tiling.h"

namespace stoker::checkpoint {
namespace {

constexpr uint64_t kPrime = (uint64_t{1} << 61U) - 1;

/// The sum of the weights of an axis's coordinates below `end`, up to a constant.
uint64_t weight_below(size_t axis, int64_t end) {
  uint64_t x = ((static_cast<uint64_t>(end) * kMaxDimensions) + axis + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9;  // SplitMix64's finaliser
  x = (x ^ (x >> 27U)) * 0x94d049bb133111eb;
  return (x ^ (x >> 31U)) % kPrime;
}

uint64_t weight(const Box& box) {
  __uint128_t product = 1;
  for (size_t axis = 0; axis < box.sizes.size(); ++axis) {
    const int64_t start = box.offsets[axis];
    const uint64_t range =
        weight_below(axis, start + box.sizes[axis]) + kPrime - weight_below(axis, start);
    product = product * range % kPrime;
  }
  return static_cast<uint64_t>(product);
}

}  // namespace

void Tiling::add(const Box& box) {
  weight_ = (weight_ + weight(box)) % kPrime;
  elements_ += element_count(box.sizes);
}

Tiling::Verdict Tiling::verdict(const Shape& shape) const {
  if (elements_ < element_count(shape)) {
    return Verdict::kGap;
  }
  const bool exact = elements_ == element_count(shape) && weight_ == weight(Box::whole(shape));
  return exact ? Verdict::kExact : Verdict::kOverlap;
}

}  // namespace stoker::checkpoint
