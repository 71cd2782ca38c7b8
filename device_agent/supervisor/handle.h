#pragma once

#include <cstdint>
#include <string_view>

#include "common/random.h"
#include "common/result.h"

namespace stoker::agent {

/// Makes the handles that name one client's buffers or kernels. The high bits are a random
/// generation, which tells this client's handles from another's. The low bits are a serial number
/// that is never reused, so a freed handle stays invalid. Not thread-safe.
class HandleSource {
 public:
  uint64_t next() { return generation_ << kSerialBits | ++serial_; }

  /// The serial number alone, which is what messages show.
  static uint64_t serial_of(uint64_t handle) { return handle & ((uint64_t{1} << kSerialBits) - 1); }

  /// Makes the error for a handle that names nothing, saying whether it was freed or never was this
  /// client's. `kind` is a word such as "buffer".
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
