/* The conformance suite's kernels (tests/cpp/device_agent/conformance_kernels.h), for the demo
 * device. */
#include <stdint.h>

typedef union Word {
  float* floats;
  double* doubles;
  int64_t integer;
  float float32;
  double float64;
} Word;

/* float* x, float value, long n */
void fill(const Word* a) {
  for (int64_t i = 0; i < a[2].integer; ++i) {
    a[0].floats[i] = a[1].float32;
  }
}

/* const float* x, float value, float* sum, long n */
void add(const Word* a) {
  for (int64_t i = 0; i < a[3].integer; ++i) {
    a[2].floats[i] = a[0].floats[i] + a[1].float32;
  }
}

/* const float* gate, float* x, float value, long n */
void gated_fill(const Word* a) {
  while (*(const volatile float*)a[0].floats == 0) {
  }
  fill(a + 1);
}

/* Five times an integer, a float, an integer and a double; then double* out */
void echo(const Word* a) {
  for (int i = 0; i < 20; ++i) {
    a[20].doubles[i] = i % 2 == 0 ? (double)a[i].integer : i % 4 == 1 ? a[i].float32 : a[i].float64;
  }
}
