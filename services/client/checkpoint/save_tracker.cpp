#include "services/client/checkpoint/save_tracker.h"

#include <algorithm>
#include <array>
#include <optional>

#include "common/random.h"

namespace stoker::checkpoint {
namespace {

/// Ends a save. This lets go of its plan and its slot, since a caller may keep handles for ever.
void end(SaveTracker::Entry& entry, SaveState state, Status outcome) {
  entry.state = state;
  entry.outcome = std::move(outcome);
  entry.submission = {};
}

}  // namespace

std::string_view to_string(SaveState state) {
  constexpr std::array<std::string_view, 5> kNames = {"filling", "staged", "durable", "skipped",
                                                      "failed"};
  return kNames.at(static_cast<size_t>(state));
}

SaveState SaveTracker::state(const Entry& entry) const {
  const std::scoped_lock lock(mutex_);
  return entry.state;
}

std::shared_ptr<const Slot> SaveTracker::slot(const Entry& entry) const {
  const std::scoped_lock lock(mutex_);
  return entry.state == SaveState::kFilling ? entry.submission.slot : nullptr;
}

Status SaveTracker::report(Entry& entry) {
  const std::scoped_lock lock(mutex_);
  entry.reported = true;
  return entry.outcome;
}

Status SaveTracker::unreported_failure() {
  const std::scoped_lock lock(mutex_);
  std::optional<Error> all = std::exchange(overdue_, std::nullopt);
  for (const std::shared_ptr<Entry>& entry : std::exchange(failures_, {})) {
    if (std::exchange(entry->reported, true)) {
      continue;
    }
    if (all) {
      all->message += "\nand " + entry->outcome.error().message;
    } else {
      all = entry->outcome.error();
    }
  }
  return all ? Status(*all) : Status();
}

void SaveTracker::note_overdue(Error why) {
  const std::scoped_lock lock(mutex_);
  overdue_ = std::move(why);
}

Status SaveTracker::check_newest() {
  const std::scoped_lock lock(mutex_);
  if (newest_ && newest_->state == SaveState::kSkipped && !std::exchange(newest_->reported, true)) {
    return within("the newest step is not in storage", newest_->outcome.error());
  }
  return {};
}

void SaveTracker::warn(std::string warning) {
  const std::scoped_lock lock(mutex_);
  warnings_.push_back(std::move(warning));
}

std::vector<std::string> SaveTracker::take_warnings() {
  const std::scoped_lock lock(mutex_);
  if (std::optional<std::string> warning = std::exchange(passed_over_, std::nullopt)) {
    warnings_.push_back(*std::move(warning));
  }
  return std::exchange(warnings_, {});
}

void SaveTracker::note_checksums(Entry& entry, std::span<const size_t> tensors,
                                 std::span<const uint32_t> crcs) {
  const std::scoped_lock lock(mutex_);
  if (entry.state == SaveState::kFilling) {
    Checksums& checksums = entry.submission.checksums;
    checksums.resize(entry.submission.plan->tensors().size(), kNoChecksum);
    for (size_t i = 0; i < tensors.size(); ++i) {
      checksums[tensors[i]] = crcs[i];
    }
  }
}

Result<Submission> SaveTracker::stage(const std::shared_ptr<Entry>& entry, uint64_t saved_at) {
  const std::scoped_lock lock(mutex_);
  if (entry->state != SaveState::kFilling) {
    return fail(Code::kInvalidArgument, "a save that is {} cannot be sealed",
                to_string(entry->state));
  }
  Submission& submission = entry->submission;
  submission.saved_at = saved_at;
  submission.stamp = random_u64() | 1U;
  if (submission.slot) {
    submission.slot->set_stamp(submission.stamp);
  }
  newest_ = entry;
  entry->state = SaveState::kStaged;
  pending_.emplace(submission.sequence, entry);
  return submission;
}

bool SaveTracker::give_up(Entry& entry, SaveState state, Error why) {
  const std::scoped_lock lock(mutex_);
  if (entry.state != SaveState::kFilling) {
    return false;
  }
  end(entry, state, std::move(why));
  return true;
}

void SaveTracker::finish(uint64_t sequence, SaveState state, Status outcome) {
  const std::scoped_lock lock(mutex_);
  if (const auto node = pending_.extract(sequence)) {
    if (state == SaveState::kSkipped && node.mapped()->submission.durable) {
      passed_over_ = fmt::format("step {} was skipped: storage could not take it in time",
                                 node.mapped()->submission.step);
    }
    end(*node.mapped(), state, std::move(outcome));
    if (state == SaveState::kFailed) {
      failures_.push_back(node.mapped());
    }
  }
}

void SaveTracker::make_durable(uint64_t sequence) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = pending_.find(sequence); found != pending_.end()) {
    found->second->submission.durable = true;
  }
}

std::vector<uint64_t> SaveTracker::pending_sequences() const {
  const std::scoped_lock lock(mutex_);
  std::vector<uint64_t> sequences;
  sequences.reserve(pending_.size());
  for (const auto& [sequence, entry] : pending_) {
    sequences.push_back(sequence);
  }
  return sequences;
}

std::vector<Submission> SaveTracker::pending() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Submission> submissions;
  submissions.reserve(pending_.size());
  for (const auto& [sequence, entry] : pending_) {
    submissions.push_back(entry->submission);
  }
  return submissions;
}

std::vector<std::shared_ptr<const Slot>> SaveTracker::slots() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<const Slot>> slots;
  slots.reserve(slots_.size());
  for (const auto& [id, slot] : slots_) {
    slots.push_back(slot);
  }
  return slots;
}

std::shared_ptr<const Slot> SaveTracker::find_slot(uint64_t id) const {
  const std::scoped_lock lock(mutex_);
  const auto found = slots_.find(id);
  return found == slots_.end() ? nullptr : found->second;
}

std::shared_ptr<const Slot> SaveTracker::add_slot(std::shared_ptr<const Slot> slot) {
  const std::scoped_lock lock(mutex_);
  const uint64_t id = slot->id;
  return slots_.emplace(id, std::move(slot)).first->second;
}

void SaveTracker::keep_slots(const std::vector<uint64_t>& ids) {
  const std::scoped_lock lock(mutex_);
  const auto dropped = [&](uint64_t id) { return std::ranges::count(ids, id) == 0; };
  std::erase_if(slots_, [&](const auto& known) { return dropped(known.first); });
  for (const auto& [sequence, entry] : pending_) {
    if (entry->submission.slot && dropped(entry->submission.slot->id)) {
      entry->submission.slot = nullptr;
    }
  }
}

}  // namespace stoker::checkpoint
