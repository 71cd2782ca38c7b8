// y = torch.clamp(x, low, high), for any grid.
#version 450
layout(local_size_x = 256) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Y { float y[]; };
layout(push_constant) uniform Arguments { float low; float high; };

void main() {
  const uint threads = gl_NumWorkGroups.x * gl_WorkGroupSize.x;
  for (uint i = gl_GlobalInvocationID.x; i < y.length(); i += threads) {
    // GLSL's own clamp is undefined for NaN, and for low > high.
    const float value = x[i];
    y[i] = isnan(value) ? value : min(max(value, low), high);
  }
}
