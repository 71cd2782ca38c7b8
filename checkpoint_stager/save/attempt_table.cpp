#include "checkpoint_stager/save/attempt_table.h"

#include <algorithm>

namespace stoker::checkpoint {
namespace {

/// Whether a listing of memory shows the save just as storage will. A commit moves the time of a
/// save that is not later than all that its claim has seen.
bool is_whole_in_memory(const StagedSave& save) {
  const std::shared_ptr<Claim> claim = save.destination.claim();
  return save.image() && save.is_complete && claim && claim->is_granted() &&
         save.info.saved_at >= claim->retention().seen_until + save.info.sequence;
}

}  // namespace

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

std::optional<Predecessor> AttemptTable::find_predecessor(std::string_view directory_identity,
                                                          std::string_view except) {
  std::optional<Predecessor> found;
  for (const auto& attempt : all()) {
    const auto saves = attempt->saves_under_way(directory_identity);
    if (saves.empty() || saves.front()->info.attempt == except) {
      continue;
    }
    if (found || attempt->is_live() || !attempt->is_all_here()) {
      return std::nullopt;
    }
    found = {saves.front()->info.attempt, saves.front()->destination.store().queue()};
    for (const auto& save : saves) {
      if (save->has_ended()) {
        continue;
      }
      if (!is_whole_in_memory(*save) || save->destination.store().queue() != found->queue) {
        return std::nullopt;
      }
      found->saved_at = std::max(found->saved_at, save->info.saved_at);
      found->must_finish_first = found->must_finish_first || save->is_milestone() ||
                                 save->replica != StagedSave::Replica::kNone;
    }
  }
  return found;
}

std::optional<Error> AttemptTable::find_stranded_step(std::string_view directory_identity) {
  for (const auto& attempt : all()) {
    const auto saves = attempt->saves_under_way(directory_identity);
    const Error& cause = attempt->last_storage_error();
    if (!attempt->is_live() && !saves.empty() && !cause.message.empty()) {
      return within(fmt::format("step {}, which an earlier job left in memory, is not in storage",
                                saves.back()->info.step),
                    cause);
    }
  }
  return std::nullopt;
}

bool AttemptTable::any_in_outage() { return std::ranges::any_of(all(), &Attempt::is_in_outage); }

void AttemptTable::take_over_commits() {
  std::ranges::for_each(all(), &Attempt::take_over_commits);
}

void AttemptTable::flush_all() {
  for (const auto& attempt : all()) {
    attempt->retry_now();
    attempt->flush_all();
    attempt->take_over_commits();
  }
}

}  // namespace stoker::checkpoint
