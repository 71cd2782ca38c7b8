// Enough of CUDA C++ to run a kernel on the CPU. A block is a team of OpenMP threads, all of which
// must reach every barrier and shuffle.
#include <omp.h>

#include <bit>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

struct alignas(16) float4 {
  float x, y, z, w;
};

struct Index {
  unsigned x, y;
};
inline thread_local Index threadIdx, blockIdx;

inline void __syncthreads() {
#pragma omp barrier
}

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }

inline float __shfl_xor_sync(unsigned /*lanes*/, float value, unsigned distance) {
  static float offered[1024];
  offered[threadIdx.x] = value;
  __syncthreads();
  const float taken = offered[threadIdx.x ^ distance];
  __syncthreads();
  return taken;
}

template <auto kKernel, class... Parameters>
void run_grid(unsigned columns, unsigned rows, int threads, Parameters... arguments) {
#pragma omp parallel num_threads(threads)
  for (unsigned block = 0; block < columns * rows; ++block) {
    threadIdx.x = omp_get_thread_num();
    blockIdx = {block % columns, block / columns};
    kKernel(arguments...);
    __syncthreads();
  }
}
