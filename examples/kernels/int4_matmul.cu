// y[m, n] = x[m, k] w[n, k]^T, where w has 4 bits a weight. Each byte holds two, the first in its
// low half; a weight is (its bits - 8) times the scale of its group of 128. k is a multiple of 128.
//
// For small m, where reading w is the cost. A warp reads 128 consecutive bytes of each of OUTPUTS
// rows of w at a time, which share its loads of x. A block has 32 * WARPS threads, and the grid is
// (n / (OUTPUTS * WARPS) rounded up, m).
#ifndef OUTPUTS
#define OUTPUTS 4
#endif
#ifndef WARPS
#define WARPS 4
#endif

constexpr int kLanes = 32;
constexpr int kWordsInGroup = 128 / 8;

/// Puts the bits in the mantissa of 2^23, since a GPU converts integers slowly.
__device__ inline float weight(unsigned word, int i) {
  return __uint_as_float((word >> (4 * i) & 15) | 0x4B000000) - (8388608.0F + 8);
}

extern "C" __global__ void __launch_bounds__(kLanes* WARPS)
    int4_matmul(const float* __restrict__ x, const unsigned char* __restrict__ w,
                const float* __restrict__ scales, float* __restrict__ y, long m, long n, long k) {
  const int lane = threadIdx.x % kLanes;
  const long first = (static_cast<long>(blockIdx.x) * WARPS + threadIdx.x / kLanes) * OUTPUTS;
  const long row = blockIdx.y;
  const long words = k / 8;
  const auto* inputs = reinterpret_cast<const float4*>(x + row * k);

  float totals[OUTPUTS] = {};
#pragma unroll 4
  for (long at = lane; at < words; at += kLanes) {
    const float4 low = inputs[2 * at];
    const float4 high = inputs[2 * at + 1];
    const float values[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int o = 0; o < OUTPUTS; ++o) {
      const long index = (first + o < n ? first + o : n - 1) * words + at;
      const unsigned word = reinterpret_cast<const unsigned*>(w)[index];
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sum += weight(word, i) * values[i];
      }
      totals[o] += sum * scales[static_cast<unsigned long>(index) / kWordsInGroup];
    }
  }

#pragma unroll
  for (int o = 0; o < OUTPUTS; ++o) {
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      totals[o] += __shfl_xor_sync(0xFFFFFFFF, totals[o], distance);
    }
    if (lane == 0 && first + o < n && row < m) {
      y[row * n + first + o] = totals[o];
    }
  }
}
