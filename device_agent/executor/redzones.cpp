#include "device_agent/executor/redzones.h"

#include <algorithm>

#include "device_agent/executor/fatal_errors.h"

namespace stoker::agent {
namespace {

constexpr uint64_t kCanaryBytes = 4096;

struct Canary {
  uint64_t address;
  uint64_t bytes;
  Report::Kind when_changed;
};

std::array<Canary, 2> canaries_of(const ResourceTable::Segment& segment) {
  const uint64_t before = std::min(segment.guarded_offset, kCanaryBytes);
  const uint64_t end = segment.guarded_offset + segment.guarded_bytes;
  return {
      {{segment.address + end, std::min(segment.bytes - end, kCanaryBytes), Report::Kind::kOverrun},
       {segment.address + segment.guarded_offset - before, before, Report::Kind::kUnderrun}}};
}

/// Read as floats of any width, these bytes are tiny and not zero. So a kernel that adds to them or
/// scales them changes them, as does one that overwrites them.
constexpr auto kPaint = [] {
  std::array<uint8_t, kCanaryBytes> paint{};
  for (std::size_t i = 0; i < paint.size(); ++i) {
    paint[i] = static_cast<uint8_t>(0xA5 + i % 7);
  }
  return paint;
}();

}  // namespace

void paint_canaries(const ResourceTable& table, const ResourceTable::Segment& segment) {
  for (const Canary& canary : canaries_of(segment)) {
    if (segment.guarded && canary.bytes != 0) {
      require(invoke(table.backend().write_memory, table.device(), canary.address, kPaint.data(),
                     canary.bytes));
    }
  }
}

void check_canaries(const ResourceTable& table, const ResourceTable::Segment& segment,
                    uint32_t argument) {
  for (const Canary& canary : canaries_of(segment)) {
    if (segment.guarded && canary.bytes != 0) {
      std::array<uint8_t, kCanaryBytes> found = kPaint;
      require(invoke(table.backend().read_memory, table.device(), canary.address, found.data(),
                     canary.bytes));
      if (found != kPaint) {
        die(Report{.kind = canary.when_changed, .number = argument});
      }
    }
  }
}

}  // namespace stoker::agent
