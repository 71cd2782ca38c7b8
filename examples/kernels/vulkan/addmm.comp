// c[m, n] = torch.addmm(bias[n], a[m, k], b[k, n], beta=beta, alpha=alpha).
//
// A block makes a square TILE of c, through shared memory. The grid is (n / TILE, m / TILE),
// rounded up.
#version 450
#ifndef TILE
#define TILE 16
#endif
layout(local_size_x = TILE, local_size_y = TILE) in;
layout(binding = 0) readonly buffer Bias { float bias[]; };
layout(binding = 1) readonly buffer A { float a[]; };
layout(binding = 2) readonly buffer B { float b[]; };
layout(binding = 3) writeonly buffer C { float c[]; };
layout(push_constant) uniform Arguments { uint m; uint n; uint k; float beta; float alpha; };

shared float a_tile[TILE][TILE];
shared float b_tile[TILE][TILE];

void main() {
  const uvec2 at = gl_LocalInvocationID.xy;
  const uint column = gl_GlobalInvocationID.x;
  const uint row = gl_GlobalInvocationID.y;
  float sum = 0;
  for (uint first = 0; first < k; first += TILE) {
    a_tile[at.y][at.x] = row < m && first + at.x < k ? a[row * k + first + at.x] : 0;
    b_tile[at.y][at.x] = column < n && first + at.y < k ? b[(first + at.y) * n + column] : 0;
    barrier();
    for (uint i = 0; i < TILE; ++i) {
      sum += a_tile[at.y][i] * b_tile[i][at.x];
    }
    barrier();
  }
  if (row < m && column < n) {
    // As in PyTorch, a beta of zero hides even a NaN.
    c[row * n + column] = alpha * sum + (beta != 0 ? beta * bias[column] : 0);
  }
}
