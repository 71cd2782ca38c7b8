// y = torch.nn.functional.conv2d(x, weight, bias, stride, padding, dilation, groups).
//
// A thread makes one element. The grid is (y's width / 8, its height / 8, batch * its channels),
// rounded up. Each pair is a height and a width.
#version 450
layout(local_size_x = 8, local_size_y = 8) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) readonly buffer Weight { float weight[]; };
layout(binding = 2) readonly buffer Bias { float bias[]; };  // May be absent.
layout(binding = 3) writeonly buffer Y { float y[]; };
layout(push_constant) uniform Arguments {
  ivec2 x_size, y_size, window, stride, padding, dilation;
  int x_channels, y_channels, groups;
};

void main() {
  const ivec2 at = ivec2(gl_GlobalInvocationID.yx);
  if (any(greaterThanEqual(at, y_size))) {
    return;
  }
  const int plane = int(gl_GlobalInvocationID.z);
  const int channel = plane % y_channels;
  const int depth = x_channels / groups;
  const int first_plane = plane / y_channels * x_channels + channel / (y_channels / groups) * depth;

  float sum = bias.length() != 0 ? bias[channel] : 0;
  for (int row = 0; row < window[0]; ++row) {
    for (int column = 0; column < window[1]; ++column) {
      const ivec2 from = at * stride - padding + ivec2(row, column) * dilation;
      if (any(lessThan(from, ivec2(0))) || any(greaterThanEqual(from, x_size))) {
        continue;
      }
      for (int i = 0; i < depth; ++i) {
        sum += x[((first_plane + i) * x_size[0] + from[0]) * x_size[1] + from[1]] *
               weight[((channel * depth + i) * window[0] + row) * window[1] + column];
      }
    }
  }
  y[(plane * y_size[0] + at[0]) * y_size[1] + at[1]] = sum;
}
