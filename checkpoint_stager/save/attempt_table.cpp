#include "checkpoint_stager/save/attempt_table.h"

#include <algorithm>

namespace stoker::checkpoint {

std::vector<std::shared_ptr<Attempt>> AttemptTable::all() {
  std::erase_if(attempts_, [](const auto& entry) { return entry.second.expired(); });
  std::vector<std::shared_ptr<Attempt>> live;
  for (const auto& [name, attempt] : attempts_) {
    if (std::shared_ptr<Attempt> held = attempt.lock()) {
      live.push_back(std::move(held));
    }
  }
  return live;
}

std::shared_ptr<Attempt> AttemptTable::find(const WriterOptions& writer) {
  std::erase_if(attempts_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Attempt>& known = attempts_[{writer.directory.value_or(Path()), writer.attempt}];
  std::shared_ptr<Attempt> attempt = known.lock();
  if (!attempt) {
    known = attempt = std::make_shared<Attempt>(context_, writer);
  }
  return attempt;
}

void AttemptTable::flush_departed(const DirectoryView& directory) {
  for (const auto& attempt : all()) {
    if (!attempt->is_live() && attempt->refresh_stores(directory)) {
      attempt->retry_now();
      attempt->flush_all();
    }
  }
}

bool AttemptTable::any_in_outage() { return std::ranges::any_of(all(), &Attempt::is_in_outage); }

void AttemptTable::flush_all() {
  for (const auto& attempt : all()) {
    attempt->retry_now();
    attempt->flush_all();
  }
}

}  // namespace stoker::checkpoint
