#pragma once

#include <array>
#include <string>

#include "spirv_module.h"

namespace stoker::vulkan {

inline constexpr std::size_t kMaxParameters = 32;

/// What a compute shader needs from its launches and its device, as read from its SPIR-V. As a
/// kernel, its parameters are its bindings in order, followed by its push constants.
struct Reflection {
  /// A storage buffer, which takes a tensor.
  struct Binding {
    uint32_t number = 0;
    /// The element type, such as "float32". It is "void" if the buffer mixes types.
    std::string element;
    bool read_only = false;
    /// Whether the shader may ask for the buffer's length, so that exactly the tensor must be
    /// bound.
    bool length_is_read = false;
  };

  /// One scalar of the push constants, or the address in a buffer reference. Its offset and size
  /// are in bytes.
  struct Constant {
    std::string type;
    uint64_t offset = 0;
    uint32_t size = 0;
  };

  /// The entry point's name, and then its id in the module.
  std::string entry;
  uint32_t function = 0;
  std::vector<Binding> bindings;
  std::vector<Constant> constants;
  /// The local size, which the shader fixes.
  std::array<uint32_t, 3> block{};
  /// This is a lower bound, since a driver may add padding.
  uint64_t shared_bytes = 0;
  std::vector<spv::Capability> capabilities;

  /// The size of the push constants, rounded up to a multiple of 4 as Vulkan requires.
  uint64_t push_bytes() const;
  /// The parameters' types, in the form of `StokerKernelLimits::signature`.
  std::string signature() const;
};

/// Describes the compute entry point called `name`, or else the one called `main`, which is the
/// only name that GLSL allows. It is safe on whatever `words_of` accepts. Throws a `Failure` if the
/// module is damaged, or the shader takes anything but tensors and numbers.
Reflection reflect(std::span<const uint32_t> words, std::string_view name);

}  // namespace stoker::vulkan
