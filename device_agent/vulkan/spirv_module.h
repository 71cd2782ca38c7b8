#pragma once

#include <cstdint>
#include <span>
#include <spirv/unified1/spirv.hpp>
#include <string_view>
#include <vector>

namespace stoker::vulkan {

/// A module begins with a header of five words, which include its version and the bound that all of
/// its ids are below.
inline constexpr std::size_t kHeaderWords = 5;
inline constexpr std::size_t kVersionWord = 1;
inline constexpr std::size_t kBoundWord = 3;

/// The version word of SPIR-V 1.`minor`.
constexpr uint32_t spirv_version(uint32_t minor) { return 0x10000 | (minor << 8); }

/// One instruction, which borrows its operands from the module's words.
struct Instruction {
  spv::Op op;
  std::span<const uint32_t> operands;

  /// These two read an operand, as a word or as a string. They throw a `Failure` if the instruction
  /// is too short.
  uint32_t operator[](std::size_t index) const;
  std::string_view text(std::size_t index) const;
};

/// Copies a binary into words. Throws a `Failure` if it has no valid SPIR-V header. The
/// instructions are not validated.
std::vector<uint32_t> words_of(std::string_view binary);
/// Splits what `words_of` returned into instructions, which point into `words`. Throws a `Failure`
/// if an instruction's length is impossible.
std::vector<Instruction> instructions_of(std::span<const uint32_t> words);

}  // namespace stoker::vulkan
