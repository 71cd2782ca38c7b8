#pragma once

#include <poll.h>

#include <functional>
#include <vector>

#include "common/fd.h"

namespace stoker::cli {

/// The descriptors for one wait, each with what to do when it is readable. An action may close any
/// of the descriptors, but must not destroy an `Fd` that was added.
class EventSet {
 public:
  void add(const Fd& descriptor, std::function<void()> action) {
    if (descriptor) {
      waits_.push_back({descriptor.get(), POLLIN, 0});
      actions_.emplace_back(&descriptor, std::move(action));
    }
  }

  /// Waits until any is ready or the deadline passes, and runs the actions in the order added.
  void wait(Deadline deadline) {
    ::poll(waits_.data(), waits_.size(), deadline.poll_timeout());
    for (std::size_t i = 0; i < waits_.size(); ++i) {
      if (waits_[i].revents != 0 && *actions_[i].first) {
        actions_[i].second();
      }
    }
  }

 private:
  std::vector<pollfd> waits_;
  std::vector<std::pair<const Fd*, std::function<void()>>> actions_;
};

}  // namespace stoker::cli
