#pragma once

#include <cstddef>
#include <cstdint>

namespace stoker::checkpoint {

/// Whether elements of that many bytes can be given to `transpose`.
constexpr bool can_transpose(int64_t element_size) {
  return element_size == 1 || element_size == 2 || element_size == 4 || element_size == 8;
}

/// Copies a matrix so that each row of `from` becomes a column of `to`. A row is dense on both
/// sides, and a pitch is the distance in bytes from one row to the next.
void transpose(std::byte* to, int64_t to_pitch, const std::byte* from, int64_t from_pitch,
               int64_t rows, int64_t columns, int64_t element_size);

}  // namespace stoker::checkpoint
