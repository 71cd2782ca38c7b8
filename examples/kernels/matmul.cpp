// c[m, n] = a[m, k] b[k, n] in float32, for any sizes.
//
// A tile of ROWS rows by VECTORS vectors of c stays in registers while DEPTH rows of b stream past
// from a packed copy. The best three numbers depend on the processor's registers and caches.
#ifndef ROWS
#define ROWS 6
#endif
#ifndef VECTORS
#define VECTORS 2
#endif
#ifndef DEPTH
#define DEPTH 256
#endif

#if defined(__AVX512F__)
constexpr long kLanes = 16;
#elif defined(__AVX__)
constexpr long kLanes = 8;
#else
constexpr long kLanes = 4;
#endif
constexpr long kColumns = VECTORS * kLanes;
using Vector = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(4), may_alias));

static long least(long a, long b) { return a < b ? a : b; }

static void multiply_tile(const float* a, const float* panel, float* c, long rows, long columns,
                          long depth, long n, long k, bool first) {
  Vector sums[ROWS][VECTORS] = {};
  const float* row[ROWS];
  for (long r = 0; r < ROWS; ++r) {
    row[r] = a + least(r, rows - 1) * k;
  }
  for (long d = 0; d < depth; ++d) {
    const auto* b = reinterpret_cast<const Vector*>(panel + d * kColumns);
#pragma GCC unroll 16
    for (long r = 0; r < ROWS; ++r) {
#pragma GCC unroll 8
      for (long v = 0; v < VECTORS; ++v) {
        sums[r][v] += row[r][d] * b[v];
      }
    }
  }
  Vector tile[ROWS][VECTORS];
#pragma GCC unroll 16
  for (long r = 0; r < ROWS; ++r) {
#pragma GCC unroll 8
    for (long v = 0; v < VECTORS; ++v) {
      tile[r][v] = sums[r][v];
    }
  }
  for (long r = 0; r < rows; ++r) {
    float* out = c + r * n;
    long j = 0;
    for (; j + kLanes <= columns; j += kLanes) {
      auto& stored = *reinterpret_cast<Vector*>(out + j);
      stored = first ? tile[r][j / kLanes] : stored + tile[r][j / kLanes];
    }
    for (; j < columns; ++j) {
      out[j] = (first ? 0 : out[j]) + tile[r][j / kLanes][j % kLanes];
    }
  }
}

extern "C" void matmul(const float* a, const float* b, float* c, long m, long n, long k) {
#pragma omp parallel for schedule(dynamic)
  for (long column = 0; column < n; column += kColumns) {
    const long columns = least(kColumns, n - column);
    alignas(64) float panel[DEPTH * kColumns];
    for (long start = 0; start < k || start == 0; start += DEPTH) {
      const long depth = least(DEPTH, k - start);
      for (long d = 0; d < depth; ++d) {
        __builtin_memcpy(panel + d * kColumns, b + (start + d) * n + column,
                         columns * sizeof(float));
        __builtin_memset(panel + d * kColumns + columns, 0, (kColumns - columns) * sizeof(float));
      }
      for (long row = 0; row < m; row += ROWS) {
        multiply_tile(a + row * k + start, panel, c + row * n + column, least(ROWS, m - row),
                      columns, depth, n, k, start == 0);
      }
    }
  }
}
