#include "spirv_module.h"

#include <cstring>

#include "failure.h"

namespace stoker::vulkan {

uint32_t Instruction::operator[](std::size_t index) const {
  if (index >= operands.size()) {
    refuse("the SPIR-V is damaged: an instruction with opcode ", uint32_t{op}, " is too short");
  }
  return operands[index];
}

std::string_view Instruction::text(std::size_t index) const {
  (void)(*this)[index];
  const auto* start = reinterpret_cast<const char*>(&operands[index]);
  return {start, ::strnlen(start, operands.subspan(index).size_bytes())};
}

std::vector<uint32_t> words_of(std::string_view binary) {
  constexpr uint32_t kMostIds = 4194303;  // By the specification.
  if (!binary.starts_with("\x03\x02\x23\x07")) {
    refuse("the binary is not SPIR-V; build it with `stoker build --target vulkan`");
  }
  if (binary.size() % sizeof(uint32_t) != 0 || binary.size() < kHeaderWords * sizeof(uint32_t)) {
    refuse("the SPIR-V is cut short");
  }
  std::vector<uint32_t> words(binary.size() / sizeof(uint32_t));
  std::memcpy(words.data(), binary.data(), binary.size());
  if (words[kBoundWord] > kMostIds) {
    refuse("the SPIR-V is damaged: it claims ", words[kBoundWord], " ids");
  }
  return words;
}

std::vector<Instruction> instructions_of(std::span<const uint32_t> words) {
  std::vector<Instruction> all;
  for (words = words.subspan(kHeaderWords); !words.empty();) {
    const uint32_t length = words[0] >> spv::WordCountShift;
    if (length == 0 || length > words.size()) {
      refuse("the SPIR-V is cut short, or damaged");
    }
    all.push_back({static_cast<spv::Op>(words[0] & spv::OpCodeMask), words.subspan(1, length - 1)});
    words = words.subspan(length);
  }
  return all;
}

}  // namespace stoker::vulkan
