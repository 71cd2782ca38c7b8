#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "stoker/compiler.h"

namespace stoker::compile {

enum class BuildId : std::uint64_t {};

/// Who a build's turn is charged to: a user, and one of that user's clients.
using BuildOwner = std::pair<uid_t, std::string>;

/// Decides which build starts next: one of the highest priority; then of the user, and that user's
/// client, with the fewest running; then of the client served longest ago; then the oldest.
/// Not thread-safe.
class BuildQueue {
 public:
  /// A lower id is an older build.
  void push(BuildId id, const BuildOwner& owner, BuildPriority priority);
  /// Does nothing if the build's priority is as high already.
  void raise(BuildId id, BuildPriority priority);
  /// The next of those that fit, or of all. It counts as running until it is removed.
  std::optional<BuildId> pop(const std::function<bool(BuildId)>& fits = {});
  /// Makes a running build wait again.
  void put_back(BuildId id);
  /// Forgets a build, waiting or running.
  void remove(BuildId id);

  std::size_t waiting() const { return waiting_.size(); }

 private:
  struct Entry {
    BuildOwner owner;
    BuildPriority priority;
  };
  struct Account {
    std::size_t builds = 0;
    std::size_t running = 0;
    std::uint64_t last_turn = 0;
  };

  std::map<BuildId, Entry> waiting_;
  std::map<BuildId, Entry> running_;
  std::map<BuildOwner, Account> accounts_;
  std::uint64_t turns_ = 0;
};

}  // namespace stoker::compile
