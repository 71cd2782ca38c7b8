#include "device_agent/executor/redzones.h"

#include <algorithm>

#include "device_agent/executor/fatal_errors.h"

namespace stoker::agent {
namespace {

constexpr uint64_t kRedzoneBytes = 4096;

struct Redzone {
  uint64_t address;
  uint64_t bytes;
  CrashReport::Kind when_changed;
};

std::array<Redzone, 2> redzones_of(const ResourceTable::Segment& segment) {
  const uint64_t before = std::min(segment.guarded_offset, kRedzoneBytes);
  const uint64_t end = segment.guarded_offset + segment.guarded_bytes;
  return {
      {{segment.address + end, std::min(segment.bytes - end, kRedzoneBytes),
        CrashReport::Kind::kOverrun},
       {segment.address + segment.guarded_offset - before, before, CrashReport::Kind::kUnderrun}}};
}

/// Read as floats of any width, these bytes are tiny and not zero. So a kernel that adds to them or
/// scales them changes them, as does one that overwrites them.
constexpr auto kPattern = [] {
  std::array<uint8_t, kRedzoneBytes> pattern{};
  for (std::size_t i = 0; i < pattern.size(); ++i) {
    pattern[i] = static_cast<uint8_t>(0xA5 + i % 7);
  }
  return pattern;
}();

}  // namespace

void fill_redzones(const ResourceTable& table, const ResourceTable::Segment& segment) {
  for (const Redzone& redzone : redzones_of(segment)) {
    if (segment.guarded && redzone.bytes != 0) {
      require(invoke(table.backend().write_memory, table.device(), redzone.address, kPattern.data(),
                     redzone.bytes));
    }
  }
}

void check_redzones(const ResourceTable& table, const ResourceTable::Segment& segment,
                    uint32_t argument) {
  for (const Redzone& redzone : redzones_of(segment)) {
    if (segment.guarded && redzone.bytes != 0) {
      std::array<uint8_t, kRedzoneBytes> found = kPattern;
      require(invoke(table.backend().read_memory, table.device(), redzone.address, found.data(),
                     redzone.bytes));
      if (found != kPattern) {
        die(CrashReport{.kind = redzone.when_changed, .number = argument});
      }
    }
  }
}

}  // namespace stoker::agent
