// The kernels of the conformance suite, for any compiler. On a GPU each runs as one thread.
#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#else
#define KERNEL extern "C" void
#endif

// NOLINTBEGIN(misc-definitions-in-headers)
KERNEL fill(float* x, float value, long n) {
  for (long i = 0; i < n; ++i) {
    x[i] = value;
  }
}

KERNEL add(const float* x, float value, float* sum, long n) {
  for (long i = 0; i < n; ++i) {
    sum[i] = x[i] + value;
  }
}

/// Fills once the gate is not zero.
KERNEL gated_fill(const float* gate, float* x, float value, long n) {
  while (*static_cast<const volatile float*>(gate) == 0) {
  }
  for (long i = 0; i < n; ++i) {
    x[i] = value;
  }
}

/// More of each kind than any calling convention has registers for.
KERNEL echo(signed char a, float b, unsigned short c, double d, int e, float f, long g, double h,
            bool i, float j, unsigned k, double l, short m, float n, unsigned char o, double p,
            long q, float r, int s, double t, double* out) {
  const auto put = [&out](double value) { *out++ = value; };
  put(a), put(b), put(c), put(d), put(e), put(f), put(g), put(h), put(i), put(j);
  put(k), put(l), put(m), put(n), put(o), put(p), put(q), put(r), put(s), put(t);
}
// NOLINTEND(misc-definitions-in-headers)
