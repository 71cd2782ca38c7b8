// y[m, n] = x[m, k] w[n, k]^T, where w has 4 bits a weight. Each byte holds two, the first in its
// low half; a weight is (its bits - 8) times the scale of its group of 128. k is a multiple of 128.
//
// OUTPUTS rows of w share each load of x, and LANES bytes are unpacked at a time.
#ifndef OUTPUTS
#define OUTPUTS 4
#endif
#ifndef LANES
#define LANES 8
#endif

constexpr long kGroup = 128;
using Floats = float __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
using Integers = int __attribute__((vector_size(LANES * 4)));

extern "C" void int4_matmul(const float* x, const unsigned char* w, const float* scales, float* y,
                            long m, long n, long k) {
  // The even and odd inputs are separated, to line up with the low and high halves of the bytes.
  auto* const split = new float[m * k];
  for (long i = 0; i < m * k; ++i) {
    split[i / k * k + i % 2 * (k / 2) + i % k / 2] = x[i];
  }
#pragma omp parallel for
  for (long first = 0; first < n; first += OUTPUTS) {
    for (long row = 0; row < m; ++row) {
      Floats totals[OUTPUTS] = {};
      for (long group = 0; group < k / kGroup; ++group) {
#pragma GCC unroll 8
        for (long o = 0; o < OUTPUTS; ++o) {
          const long output = first + o < n ? first + o : n - 1;
          Floats sum = {};
#pragma GCC unroll 16
          for (long step = 0; step < kGroup / 2; step += LANES) {
            const long at = group * kGroup / 2 + step;
            Integers bytes;
#pragma omp simd simdlen(LANES)
            for (long lane = 0; lane < LANES; ++lane) {
              bytes[lane] = w[output * k / 2 + at + lane];
            }
            const auto* even = reinterpret_cast<const Floats*>(split + row * k + at);
            const auto* odd = reinterpret_cast<const Floats*>(split + row * k + k / 2 + at);
            sum += __builtin_convertvector((bytes & 15) - 8, Floats) * *even;
            sum += __builtin_convertvector((bytes >> 4) - 8, Floats) * *odd;
          }
          totals[o] += sum * scales[output * (k / kGroup) + group];
        }
      }
      for (long o = 0; o < OUTPUTS && first + o < n; ++o) {
        float total = 0;
        for (long lane = 0; lane < LANES; ++lane) {
          total += totals[o][lane];
        }
        y[row * n + first + o] = total;
      }
    }
  }
  delete[] split;
}
