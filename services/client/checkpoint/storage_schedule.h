#pragma once

#include <cstdint>
#include <optional>
#include <utility>

namespace stoker::checkpoint {

/// Which steps go to storage; the rest stay in memory. It depends on the steps alone, so all ranks
/// decide alike. Not thread-safe.
class StorageSchedule {
 public:
  /// `every` is 1 or more. Multiples of `keep_every`, unless it is 0, go besides.
  StorageSchedule(uint64_t every, uint64_t keep_every) : every_(every), keep_every_(keep_every) {}

  /// A step in memory needs a slot beside those being written and filled.
  [[nodiscard]] uint32_t slots() const { return every_ == 1 ? 2 : 3; }
  void resume_from(std::optional<uint64_t> step) { last_ = step; }
  /// Notes a save, which goes to storage if it is at a multiple or has passed one since the last.
  bool advance_to(uint64_t step) {
    const uint64_t previous = std::exchange(last_, step).value_or(step);
    return step % every_ == 0 || step / every_ != previous / every_ ||
           (keep_every_ != 0 && step % keep_every_ == 0);
  }

 private:
  uint64_t every_;
  uint64_t keep_every_;
  std::optional<uint64_t> last_;
};

}  // namespace stoker::checkpoint
