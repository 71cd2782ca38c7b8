// The kernels of the GPU suite. The driver double is built from this file too.

extern "C" __global__ void scale(float* __restrict__ x, float a, long n) {
  const long i = static_cast<long>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < n) {
    x[i] *= a;
  }
}

/// The last thread of a grid of (2, 3, 4) blocks of (5, 6, 7) writes where it is.
extern "C" __global__ void locate(unsigned* out) {
  if (blockIdx.x + blockIdx.y + blockIdx.z + threadIdx.x + threadIdx.y + threadIdx.z == 21) {
    out[0] = blockIdx.x, out[1] = blockIdx.y, out[2] = blockIdx.z;
    out[3] = threadIdx.x, out[4] = threadIdx.y, out[5] = threadIdx.z;
  }
}

/// Has 4 KiB of static shared memory.
extern "C" __global__ void __launch_bounds__(128) bounded(int* x) {
  __shared__ volatile int table[1024];
  table[threadIdx.x] = static_cast<int>(threadIdx.x);
  x[threadIdx.x] = table[threadIdx.x];
}

extern "C" __global__ void spin(const int* until) {
  while (*static_cast<const volatile int*>(until) == 0) {
  }
}

extern "C" __global__ void give_up() { __trap(); }

extern "C" __global__ void greet() { printf("hello from the GPU\n"); }

extern "C" __global__ void insist(int answer) { assert(answer == 42); }

template <class T>
__global__ void store(T* x, T value) {
  *x = value;
}

enum class Sign : signed char { kMinus = -1, kPlus = 1 };
struct Box {
  short depth;
  double width;
  float height;
};

extern "C" __global__ void volume_of(Sign sign, Box box, double* out) {
  *out = static_cast<int>(sign) * box.depth * box.width * box.height;
}
