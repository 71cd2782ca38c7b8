// y = torch.nn.functional.interpolate(x, y_size, mode="bilinear" or "nearest").
//
// The grid is (y's width / 8, its height / 8, batch * channels), rounded up. Each pair is a height
// and a width. `scale` is x_size / y_size, which the caller works out because a device's division
// need not round as PyTorch's does.
#version 450
layout(local_size_x = 8, local_size_y = 8) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Y { float y[]; };
layout(push_constant) uniform Arguments { ivec2 x_size, y_size; vec2 scale; bool bilinear; };

float pixel(ivec2 at) {
  at = min(at, x_size - 1);
  return x[(gl_GlobalInvocationID.z * x_size[0] + at[0]) * x_size[1] + at[1]];
}

float between_pixels(vec2 at) {
  const ivec2 corner = ivec2(at);
  const vec2 share = at - corner;
  return mix(mix(pixel(corner), pixel(corner + ivec2(0, 1)), share[1]),
             mix(pixel(corner + ivec2(1, 0)), pixel(corner + 1), share[1]), share[0]);
}

void main() {
  const ivec2 at = ivec2(gl_GlobalInvocationID.yx);
  if (all(lessThan(at, y_size))) {
    y[(gl_GlobalInvocationID.z * y_size[0] + at[0]) * y_size[1] + at[1]] =
        bilinear ? between_pixels(max((at + 0.5) * scale - 0.5, 0)) : pixel(ivec2(at * scale));
  }
}
