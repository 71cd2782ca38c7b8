#include "services/client/checkpoint/transpose.h"

#include <emmintrin.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace stoker::checkpoint {
namespace {

/// The bytes that one pass writes to each row of the destination. They are whole cache lines, and
/// come from few enough rows of the source that those stay in the cache until they are used up.
constexpr int64_t kPassWidth = 128;

/// Wraps the type, whose attributes a template argument would drop.
struct Lanes {
  __m128i bits;
};

/// Takes elements from `a` and `b` in turn, and stores the first half of the result in `low`.
template <int64_t Size>
void interleave(__m128i a, __m128i b, Lanes& low, Lanes& high) {
  if constexpr (Size == 1) {
    low.bits = _mm_unpacklo_epi8(a, b);
    high.bits = _mm_unpackhi_epi8(a, b);
  } else if constexpr (Size == 2) {
    low.bits = _mm_unpacklo_epi16(a, b);
    high.bits = _mm_unpackhi_epi16(a, b);
  } else if constexpr (Size == 4) {
    low.bits = _mm_unpacklo_epi32(a, b);
    high.bits = _mm_unpackhi_epi32(a, b);
  } else {
    low.bits = _mm_unpacklo_epi64(a, b);
    high.bits = _mm_unpackhi_epi64(a, b);
  }
}

/// Transposes a square whose rows each fill a register. Each round interleaves the upper half of
/// its rows with the lower half.
template <int64_t Size>
[[gnu::always_inline]] inline void transpose_tile(std::byte* to, int64_t to_pitch,
                                                  const std::byte* from, int64_t from_pitch) {
  constexpr int64_t kSide = sizeof(__m128i) / Size;
  std::array<Lanes, kSide> rows{};
#pragma GCC unroll 16
  for (int64_t i = 0; i < kSide; ++i) {
    rows[i].bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + (i * from_pitch)));
  }
#pragma GCC unroll 4
  for (int64_t done = 1; done < kSide; done *= 2) {
    std::array<Lanes, kSide> mixed{};
#pragma GCC unroll 8
    for (int64_t i = 0; i < kSide / 2; ++i) {
      interleave<Size>(rows[i].bits, rows[i + (kSide / 2)].bits, mixed[2 * i], mixed[(2 * i) + 1]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kSide; ++i) {
      rows[i].bits = mixed[i].bits;
    }
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < kSide; ++i) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + (i * to_pitch)), rows[i].bits);
  }
}

template <int64_t Size>
void transpose_matrix(std::byte* to, int64_t to_pitch, const std::byte* from, int64_t from_pitch,
                      int64_t rows, int64_t columns) {
  constexpr int64_t kSide = sizeof(__m128i) / Size;
  const auto target = [&](int64_t row, int64_t column) {
    return to + (column * to_pitch) + (row * Size);
  };
  const auto source = [&](int64_t row, int64_t column) {
    return from + (row * from_pitch) + (column * Size);
  };
  const int64_t tiled_rows = rows / kSide * kSide;
  const int64_t tiled_columns = columns / kSide * kSide;
  for (int64_t first = 0; first < tiled_rows; first += kPassWidth / Size) {
    const int64_t end = std::min(first + (kPassWidth / Size), tiled_rows);
    for (int64_t column = 0; column < tiled_columns; column += kSide) {
      for (int64_t row = first; row < end; row += kSide) {
        transpose_tile<Size>(target(row, column), to_pitch, source(row, column), from_pitch);
      }
    }
    for (int64_t column = tiled_columns; column < columns; ++column) {
#pragma GCC unroll 4
      for (int64_t row = first; row < end; ++row) {
        std::memcpy(target(row, column), source(row, column), Size);
      }
    }
  }
  for (int64_t row = tiled_rows; row < rows; ++row) {
#pragma GCC unroll 4
    for (int64_t column = 0; column < columns; ++column) {
      std::memcpy(target(row, column), source(row, column), Size);
    }
  }
}

}  // namespace

void transpose(std::byte* to, int64_t to_pitch, const std::byte* from, int64_t from_pitch,
               int64_t rows, int64_t columns, int64_t element_size) {
  const auto of_that_size = element_size == 1   ? transpose_matrix<1>
                            : element_size == 2 ? transpose_matrix<2>
                            : element_size == 4 ? transpose_matrix<4>
                                                : transpose_matrix<8>;
  of_that_size(to, to_pitch, from, from_pitch, rows, columns);
}

}  // namespace stoker::checkpoint
