#include "compile_worker/queue/build_queue.h"

#include <algorithm>
#include <tuple>

namespace stoker::compile {

void JobQueue::push(JobId id, const Owner& owner, BuildPriority priority) {
  waiting_.emplace(id, Entry{owner, priority});
  ++accounts_[owner].jobs;
}

void JobQueue::raise(JobId id, BuildPriority priority) {
  Entry& entry = (running_.contains(id) ? running_ : waiting_).at(id);
  entry.priority = std::max(entry.priority, priority);
}

std::optional<JobId> JobQueue::pop(const std::function<bool(JobId)>& fits) {
  std::map<uid_t, std::size_t> running_by_user;
  for (const auto& [id, entry] : running_) {
    ++running_by_user[entry.owner.first];
  }
  const auto next = std::ranges::min_element(waiting_, {}, [&](const auto& job) {
    const Entry& entry = job.second;
    const Account& account = accounts_.at(entry.owner);
    return std::tuple(fits && !fits(job.first), -static_cast<int>(entry.priority),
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

void JobQueue::put_back(JobId id) {
  --accounts_.at(running_.at(id).owner).running;
  waiting_.insert(running_.extract(id));
}

void JobQueue::remove(JobId id) {
  const bool was_running = running_.contains(id);
  const auto job = (was_running ? running_ : waiting_).extract(id);
  if (!job) {
    return;
  }
  Account& account = accounts_.at(job.mapped().owner);
  account.running -= was_running ? 1 : 0;
  if (--account.jobs == 0) {
    accounts_.erase(job.mapped().owner);
  }
}

}  // namespace stoker::compile
