#pragma once

#include <cstdint>
#include <cstring>
#include <string>

#include "common/shared_memory.h"

namespace stoker::checkpoint {

/// Shared memory that holds the image of one rank's data file. The stager makes it, and both the
/// stager and its client map it.
///
/// Its last eight bytes are a *stamp*, by which a client that has lost its stager can tell what the
/// slot holds:
/// - The stager sets the stamp to 0 when it hands the slot out to be filled.
/// - The client sets it to a random number when it seals the slot.
/// - The stager inverts its bits at the commit. A save whose outcome the client never heard is then
///   not written a second time, over whatever has replaced it since.
struct Slot {
  static constexpr Bytes kStampSize{sizeof(uint64_t)};

  uint64_t id = 0;  ///< It is random, so it stays unique across stagers.
  SharedMemory memory;
  std::string lock_refusal = {};  ///< Why it could not be locked in RAM, or empty if it is locked.

  [[nodiscard]] uint64_t stamp() const {
    uint64_t value = 0;
    std::memcpy(&value, memory.bytes().last(sizeof value).data(), sizeof value);
    return value;
  }
  void set_stamp(uint64_t value) const {
    std::memcpy(memory.bytes().last(sizeof value).data(), &value, sizeof value);
  }
};

}  // namespace stoker::checkpoint
