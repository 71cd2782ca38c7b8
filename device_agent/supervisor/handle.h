#pragma once

#include <cstdint>
#include <string_view>

#include "common/random.h"
#include "common/result.h"

namespace stoker::agent {

/// Makes one client's handles: a random generation, then a serial number that is never reused.
class HandleSource {
 public:
  uint64_t next() { return generation_ << kSerialBits | ++serial_; }

  /// The short number by which people know a handle.
  static uint64_t serial_of(uint64_t handle) { return handle & ((uint64_t{1} << kSerialBits) - 1); }

  /// Why a handle that names nothing is refused.
  Error refuse(std::string_view kind, uint64_t handle) const {
    const bool ours = handle >> kSerialBits == generation_ && serial_of(handle) <= serial_;
    return fail(Code::kInvalidArgument, "{} {} {}", kind, serial_of(handle),
                ours ? "has been freed" : "does not belong to this client");
  }

 private:
  static constexpr unsigned kSerialBits = 36;

  uint64_t generation_ = random_u64() >> kSerialBits;
  uint64_t serial_ = 0;
};

}  // namespace stoker::agent
