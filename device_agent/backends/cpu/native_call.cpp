#include "device_agent/backends/cpu/native_call.h"

#include <array>
#include <bit>
#include <tuple>

namespace stoker::agent {
namespace {

// The x86-64 System V convention fills the integer and the floating-point registers separately, and
// passes the remaining arguments on the stack in order, eight bytes each. A function ignores what
// it does not take, so one call that fills all the registers and the stack suits any signature.
constexpr std::size_t kIntegerRegisters = 6;
constexpr std::size_t kFloatRegisters = 8;
constexpr std::size_t kStackWords = 32 - kIntegerRegisters;

}  // namespace

void call_native(void* function, std::span<const StokerParameter> parameters,
                 const uint64_t* words) {
  std::array<uint64_t, kIntegerRegisters> integers{};
  std::array<double, kFloatRegisters> floats{};
  std::array<uint64_t, kStackWords> stack{};
  std::size_t integer_count = 0;
  std::size_t float_count = 0;
  std::size_t stack_count = 0;
  for (const StokerParameter& parameter : parameters) {
    const uint64_t word = *words++;
    const bool is_float = parameter.kind == STOKER_PARAMETER_FLOAT;
    if (is_float && float_count < floats.size()) {
      floats[float_count++] = std::bit_cast<double>(word);
    } else if (!is_float && integer_count < integers.size()) {
      integers[integer_count++] = word;
    } else {
      stack[stack_count++] = word;
    }
  }
  std::apply([&](auto... all) { reinterpret_cast<void (*)(decltype(all)...)>(function)(all...); },
             std::tuple_cat(integers, floats, stack));
}

}  // namespace stoker::agent
