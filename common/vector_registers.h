#pragma once

namespace stoker {

/// Call this after any checksum of ISA-L's. Its AVX-512 code returns with the upper parts of the
/// vector registers in use, and until they are cleared, this thread's SSE instructions can run
/// three times slower.
inline void clear_upper_vector_registers() {
  if (__builtin_cpu_supports("avx")) {
    asm volatile("vzeroupper");
  }
}

}  // namespace stoker
