#pragma once

#include <optional>

#include "spirv_module.h"

// Lavapipe allows an invocation 65,535 iterations for all of its loops together. After that it
// silently ends every loop at the first iteration, which gives wrong results. To detect this, a
// short extra loop is added after the shader's own code. If that loop is cut short, it sets a flag
// in a buffer.
namespace stoker::vulkan {

/// The contents of the buffer that the extra loop uses.
struct LoopGuard {
  /// The loop's length. The shader reads it at run time, so that the driver cannot unroll the loop.
  uint32_t rounds = 4;
  /// The shader sets it to 1 if the loop was cut short.
  uint32_t tripped = 0;
};

/// Returns a copy of the module in which the entry point with the id `function` ends with the extra
/// loop, whose buffer is at `binding`. Returns nothing if the module needs no guard, because it has
/// no loop or no buffer to write a result to.
std::optional<std::vector<uint32_t>> with_loop_guard(std::span<const uint32_t> words,
                                                     uint32_t function, uint32_t binding);

}  // namespace stoker::vulkan
