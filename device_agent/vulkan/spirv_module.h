#pragma once

#include <cstdint>
#include <span>
#include <spirv/unified1/spirv.hpp>
#include <string_view>
#include <vector>

namespace stoker::vulkan {

inline constexpr std::size_t kHeaderWords = 5;
inline constexpr std::size_t kVersionWord = 1;
inline constexpr std::size_t kBoundWord = 3;

constexpr uint32_t spirv_version(uint32_t minor) { return 0x10000 | (minor << 8); }

struct Instruction {
  spv::Op op;
  std::span<const uint32_t> operands;

  /// These two refuse an instruction that is too short.
  uint32_t operator[](std::size_t index) const;
  std::string_view text(std::size_t index) const;
};

/// Refuses what is not SPIR-V, or is cut short. Does not check that the code is valid.
std::vector<uint32_t> words_of(std::string_view binary);
/// The result points into `words`, which `words_of` returned.
std::vector<Instruction> instructions_of(std::span<const uint32_t> words);

}  // namespace stoker::vulkan
