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

/// Identifies a build within the pool. Ids rise, so a lower one is an older build.
enum class BuildId : std::uint64_t {};

/// Whose turn a build uses: a user's id, and the name of one of that user's clients.
using BuildOwner = std::pair<uid_t, std::string>;

/// Decides which build starts next, so that no user or client can crowd out the others. It compares
/// waiting builds by these rules, in order:
///
/// 1. The highest priority.
/// 2. The user with the fewest builds running.
/// 3. The client with the fewest builds running.
/// 4. The client whose last build started longest ago.
/// 5. The oldest build.
///
/// Not thread-safe.
class BuildQueue {
 public:
  /// Adds a waiting build.
  void push(BuildId id, const BuildOwner& owner, BuildPriority priority);
  /// Raises the priority of a waiting or running build. It never lowers it.
  void raise(BuildId id, BuildPriority priority);
  /// Returns the next build that `fits` accepts, or the next of all if `fits` is empty. That build
  /// counts as running until it is removed or put back.
  std::optional<BuildId> pop(const std::function<bool(BuildId)>& fits = {});
  /// Makes a running build wait again. It keeps its priority and its age.
  void put_back(BuildId id);
  /// Forgets a build, whether it is waiting or running.
  void remove(BuildId id);

  std::size_t waiting() const { return waiting_.size(); }

 private:
  struct Entry {
    BuildOwner owner;
    BuildPriority priority;
  };
  /// What one owner has in the queue. It exists while the owner has any build.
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
