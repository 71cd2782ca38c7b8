#include "device_agent/vulkan/failure.h"
#include "device_agent/vulkan/loop_guard.h"
#include "device_agent/vulkan/reflection.h"
#include "services/client/device/signature.h"
#include "tests/fuzz/target.h"

namespace stoker::fuzz {
namespace {

using namespace vulkan;

bool spirv(std::string_view input) {
  Reflection shader;
  std::optional<std::vector<uint32_t>> guarded;
  try {
    const std::vector<uint32_t> words = words_of(input);
    shader = reflect(words, "scale");
    guarded = with_loop_guard(words, shader.function, 1024);
  } catch (const Failure& failure) {
    expect(failure.status == STOKER_INVALID_ARGUMENT, "a refusal leaves the executor running");
    return false;
  }
  expect(shader.signature().size() < sizeof(StokerKernelLimits::signature), "a signature fits");
  expect(must(agent::parse_signature(shader.signature())).size() ==
             shader.bindings.size() + shader.constants.size(),
         "the client finds the same parameters");
  for (const Reflection::Constant& constant : shader.constants) {
    expect(
        constant.size <= sizeof(uint64_t) && constant.offset + constant.size <= shader.push_bytes(),
        "a constant fits its word and its block");
  }
  expect(!guarded || instructions_of(*guarded).back().op == spv::OpFunctionEnd,
         "a guarded module is whole");
  return true;
}

}  // namespace

std::vector<Target> vulkan_targets() { return {{"spirv", spirv}}; }

}  // namespace stoker::fuzz
