#pragma once

#include <optional>

#include "spirv_module.h"

// Lavapipe gives an invocation 65,535 rounds for all its loops together. After that every loop ends
// at its first round, and nothing says so. The guard is one more loop, after the shader's own end,
// that reports being cut short.
namespace stoker::vulkan {

/// The contents of the guard's buffer.
struct LoopGuard {
  /// Read at run time, so that the driver cannot unroll the loop.
  uint32_t rounds = 4;
  uint32_t tripped = 0;
};

/// A copy in which the entry point `function` ends with the guard, whose buffer is at `binding`.
/// Nothing if the module has no loop, or nowhere to write.
std::optional<std::vector<uint32_t>> with_loop_guard(std::span<const uint32_t> words,
                                                     uint32_t function, uint32_t binding);

}  // namespace stoker::vulkan
