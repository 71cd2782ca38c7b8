#pragma once

#include <array>
#include <string>

#include "spirv_module.h"

namespace stoker::vulkan {

inline constexpr std::size_t kMaxParameters = 32;

/// What a compute shader asks of its launches and of its device. Its parameters are its bindings,
/// and then its push constants.
struct Reflection {
  struct Binding {
    uint32_t number = 0;
    std::string element;  ///< Such as "float32", or "void" for a mixture.
    bool read_only = false;
    bool measured = false;  ///< The shader may ask for its length.
  };

  /// A scalar, or the address in a buffer reference.
  struct Constant {
    std::string type;
    uint64_t offset = 0;
    uint32_t size = 0;
  };

  std::string entry;
  uint32_t function = 0;
  std::vector<Binding> bindings;
  std::vector<Constant> constants;
  std::array<uint32_t, 3> block{};
  /// A lower bound, since a driver may pad.
  uint64_t shared_bytes = 0;
  std::vector<spv::Capability> capabilities;

  /// A multiple of 4.
  uint64_t push_bytes() const;
  /// As `StokerKernelLimits` has it.
  std::string signature() const;
};

/// Of the compute entry point called `name`, or else `main`, which is all that GLSL can call it.
/// Safe on any words. Refuses a shader that takes anything but tensors and numbers.
Reflection reflect(std::span<const uint32_t> words, std::string_view name);

}  // namespace stoker::vulkan
