#pragma once

#include <cstdint>
#include <optional>
#include <utility>

namespace stoker::checkpoint {

/// Decides which steps go to storage, while the rest stay in memory only. It depends on the step
/// numbers alone, so all ranks decide alike. Not thread-safe.
class StorageSchedule {
 public:
  /// A step goes to storage at each multiple of `every`, which must be at least 1. Multiples of
  /// `keep_every` go too, unless that is 0.
  StorageSchedule(uint64_t every, uint64_t keep_every) : every_(every), keep_every_(keep_every) {}

  /// How many slots a rank needs. One is being written while another is being filled, and a step
  /// that stays in memory takes a third.
  [[nodiscard]] uint32_t slots() const { return every_ == 1 ? 2 : 3; }
  /// Tells it which step was restored, if any.
  void resume_from(std::optional<uint64_t> step) { last_ = step; }
  /// Notes a save and returns whether it goes to storage. It does if its step is a multiple, or if
  /// a multiple lies between the previous save's step and this one.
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
