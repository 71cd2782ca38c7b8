// c[m, n] = a[m, k] b[k, n] in float32, for any sizes.
//
// A block of (TILE / WORK)^2 threads makes a square TILE of c, and each thread keeps a square of
// side WORK in registers. DEPTH columns of a and rows of b pass through shared memory at a time,
// while the next are fetched. The grid is (n / TILE, m / TILE), rounded up.
#ifndef TILE
#define TILE 128
#endif
#ifndef WORK
#define WORK 8
#endif
#ifndef DEPTH
#define DEPTH 8
#endif

constexpr int kSide = TILE / WORK;
constexpr int kThreads = kSide * kSide;
constexpr int kFetches = TILE * DEPTH / kThreads;
static_assert(WORK % 4 == 0 && TILE % WORK == 0 && TILE * DEPTH % kThreads == 0);

/// Returns the place in the tile of a thread's row or column `i`. Threads take turns in runs of
/// four, so that a warp reads consecutive banks of shared memory.
__device__ inline int place(int thread, int i) { return (i / 4 * kSide + thread) * 4 + i % 4; }

__device__ inline void read_share(const float* line, int thread, float (&share)[WORK]) {
#pragma unroll
  for (int i = 0; i < WORK; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(line + place(thread, i));
    share[i] = four.x, share[i + 1] = four.y, share[i + 2] = four.z, share[i + 3] = four.w;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    matmul(const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ c, long m,
           long n, long k) {
  // The tile of a is transposed. Its padding spreads those writes over the banks.
  alignas(16) __shared__ float a_tile[2][DEPTH][TILE + 4];
  alignas(16) __shared__ float b_tile[2][DEPTH][TILE];
  const int thread = threadIdx.x;
  const long top = static_cast<long>(blockIdx.y) * TILE;
  const long left = static_cast<long>(blockIdx.x) * TILE;

  float a_next[kFetches];
  float b_next[kFetches];
  const auto fetch = [&](long start) {
#pragma unroll
    for (int i = 0; i < kFetches; ++i) {
      const int at = thread + i * kThreads;
      const long a_row = top + at / DEPTH, a_column = start + at % DEPTH;
      const long b_row = start + at / TILE, b_column = left + at % TILE;
      a_next[i] = a_row < m && a_column < k ? a[a_row * k + a_column] : 0.0F;
      b_next[i] = b_row < k && b_column < n ? b[b_row * n + b_column] : 0.0F;
    }
  };

  float sums[WORK][WORK] = {};
  fetch(0);
  int side = 0;
  for (long start = 0; start < k; start += DEPTH, side ^= 1) {
#pragma unroll
    for (int i = 0; i < kFetches; ++i) {
      const int at = thread + i * kThreads;
      a_tile[side][at % DEPTH][at / DEPTH] = a_next[i];
      b_tile[side][at / TILE][at % TILE] = b_next[i];
    }
    // One barrier a step is enough: the buffer that the next step fills was last read before it.
    __syncthreads();
    fetch(start + DEPTH);
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      float rows[WORK];
      float columns[WORK];
      read_share(a_tile[side][d], thread / kSide, rows);
      read_share(b_tile[side][d], thread % kSide, columns);
#pragma unroll
      for (int i = 0; i < WORK * WORK; ++i) {
        sums[i / WORK][i % WORK] += rows[i / WORK] * columns[i % WORK];
      }
    }
  }

#pragma unroll
  for (int i = 0; i < WORK * WORK; ++i) {
    const long row = top + place(thread / kSide, i / WORK);
    const long column = left + place(thread % kSide, i % WORK);
    if (row < m && column < n) {
      c[row * n + column] = sums[i / WORK][i % WORK];
    }
  }
}
