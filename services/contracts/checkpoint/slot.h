#pragma once

#include <cstdint>
#include <cstring>
#include <string>

#include "common/shared_memory.h"

namespace stoker::checkpoint {

/// Memory that holds the image of one rank's file, mapped by the stager and its client.
///
/// Its last bytes are a stamp. The stager clears it when it hands the slot out, and the client
/// sets it to a random number on sealing. A client that has lost its stager can thus tell whether
/// a slot still holds its save. The stager inverts it at the commit, so that a save whose outcome
/// the client never heard is not written again, over whatever has replaced it since.
struct Slot {
  static constexpr Bytes kStampSize{sizeof(uint64_t)};

  uint64_t id = 0;  ///< Random.
  SharedMemory memory;
  std::string lock_refusal = {};  ///< Empty if the stager has locked it in RAM.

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
