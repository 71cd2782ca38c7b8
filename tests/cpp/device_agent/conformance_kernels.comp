// The kernels of conformance_kernels.h for Vulkan, one for each macro. Bindings come before push
// constants, so a pointer that follows a number is a buffer reference.
#version 450
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_shader_explicit_arithmetic_types : require

layout(buffer_reference, buffer_reference_align = 4) buffer Floats { float at[]; };
layout(buffer_reference, buffer_reference_align = 8) buffer Doubles { double at[]; };

#if defined(KERNEL_fill)
layout(local_size_x = 64) in;
layout(binding = 0) buffer X { float x[]; };
layout(push_constant) uniform Arguments { float value; int64_t n; };

void main() {
  for (uint i = gl_LocalInvocationIndex; i < n; i += gl_WorkGroupSize.x) {
    x[i] = value;
  }
}

#elif defined(KERNEL_add)
layout(binding = 0) readonly buffer X { float x[]; };
layout(push_constant) uniform Arguments { float value; Floats sum; int64_t n; };

void main() {
  for (int i = 0; i < n; ++i) {
    sum.at[i] = x[i] + value;
  }
}

#elif defined(KERNEL_gated_fill)
// Whole vectors: lavapipe's spare lanes would read the gate as shut, and wait to the end.
layout(local_size_x = 16) in;
layout(binding = 0) readonly volatile coherent buffer Gate { float gate[]; };
// Only through a reference can a shader fault.
layout(push_constant) uniform Arguments { Floats x; float value; int64_t n; };

// Where a loop cannot go on for ever, each of many blocks waits for a while in turn.
void main() {
  const uint max_turns = gl_NumWorkGroups.x > 1 ? 60000 : ~0u;
  bool open = false;
  for (uint i = 0; i < max_turns && !open; ++i) {
    open = gate[0] != 0;
  }
  for (int i = 0; open && i < n; ++i) {
    x.at[i] = value;
  }
}

#elif defined(KERNEL_echo)
layout(push_constant) uniform Arguments {
  int8_t a; float b; uint16_t c; double d; int e; float f; int64_t g; double h; bool i; float j;
  uint k; double l; int16_t m; float n; uint8_t o; double p; int64_t q; float r; int s; double t;
  Doubles result;
};

void main() {
  const double all[] = {a, b, c, d, e, f, g, h, double(i), j, k, l, m, n, o, p, q, r, s, t};
  for (int index = 0; index < all.length(); ++index) {
    result.at[index] = all[index];
  }
}
#endif
