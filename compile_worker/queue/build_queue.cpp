#include "compile_worker/queue/build_queue.h"

#include <algorithm>
#include <tuple>

namespace stoker::compile {

void BuildQueue::push(BuildId id, const BuildOwner& owner, BuildPriority priority) {
  waiting_.emplace(id, Entry{owner, priority});
  ++accounts_[owner].builds;
}

void BuildQueue::raise(BuildId id, BuildPriority priority) {
  Entry& entry = (running_.contains(id) ? running_ : waiting_).at(id);
  entry.priority = std::max(entry.priority, priority);
}

std::optional<BuildId> BuildQueue::pop(const std::function<bool(BuildId)>& fits) {
  std::map<uid_t, std::size_t> running_by_user;
  for (const auto& [id, entry] : running_) {
    ++running_by_user[entry.owner.first];
  }
  const auto next = std::ranges::min_element(waiting_, {}, [&](const auto& build) {
    const Entry& entry = build.second;
    const Account& account = accounts_.at(entry.owner);
    return std::tuple(fits && !fits(build.first), -static_cast<int>(entry.priority),
                      running_by_user[entry.owner.first], account.running, account.last_turn);
  });
  if (next == waiting_.end() || (fits && !fits(next->first))) {
    return std::nullopt;
  }
  Account& account = accounts_.at(next->second.owner);
  ++account.running;
  account.last_turn = ++turns_;
  return running_.insert(waiting_.extract(next)).position->first;
}

void BuildQueue::put_back(BuildId id) {
  --accounts_.at(running_.at(id).owner).running;
  waiting_.insert(running_.extract(id));
}

void BuildQueue::remove(BuildId id) {
  const bool was_running = running_.contains(id);
  const auto build = (was_running ? running_ : waiting_).extract(id);
  if (!build) {
    return;
  }
  Account& account = accounts_.at(build.mapped().owner);
  account.running -= was_running ? 1 : 0;
  if (--account.builds == 0) {
    accounts_.erase(build.mapped().owner);
  }
}

}  // namespace stoker::compile
