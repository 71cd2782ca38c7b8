#include "compile_worker/job_queue.h"

#include <algorithm>
#include <tuple>

namespace stoker::compile {

void JobQueue::push(JobId id, const Owner& owner, BuildPriority priority) {
  waiting_.emplace(id, Entry{owner, priority});
  ++accounts_[owner].jobs;
}

void JobQueue::raise(JobId id, BuildPriority priority) {
  if (const auto job = waiting_.find(id); job != waiting_.end()) {
    job->second.priority = std::max(job->second.priority, priority);
  }
}

std::optional<JobId> JobQueue::pop() {
  if (waiting_.empty()) {
    return std::nullopt;
  }
  std::map<uid_t, std::size_t> running_by_user;
  for (const auto& [id, entry] : running_) {
    ++running_by_user[entry.owner.first];
  }
  const auto next = std::ranges::min_element(waiting_, {}, [&](const auto& job) {
    const Entry& entry = job.second;
    const Account& account = accounts_.at(entry.owner);
    return std::tuple(-static_cast<int>(entry.priority), running_by_user[entry.owner.first],
                      account.running, account.last_turn);
  });
  Account& account = accounts_.at(next->second.owner);
  ++account.running;
  account.last_turn = ++turns_;
  return running_.insert(waiting_.extract(next)).position->first;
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
