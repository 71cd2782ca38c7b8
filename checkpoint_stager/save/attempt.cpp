#include "checkpoint_stager/save/attempt.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "checkpoint_stager/storage/notices.h"
#include "services/host/log.h"

namespace stoker::checkpoint {
namespace {

using State = StagedSave::State;

constexpr Duration kShortestPoll = 10ms;
constexpr Duration kLongestPoll = 1s;
/// The stagers that only wait for a commit pause at least this long for each of the job's ranks, so
/// that their requests together do not grow with the job.
constexpr Duration kPollPausePerRank = std::chrono::microseconds(250);
/// Finished rounds are remembered for this many saves, so that a rank that lags behind the others
/// still hears at once that a save was refused.
constexpr uint64_t kRoundsRemembered = 256;
constexpr size_t kRanksNamed = 16;

double seconds_since_epoch(const SaveInfo& info) { return to_seconds(Duration(info.saved_at)); }

std::string name_ranks(std::span<const uint32_t> ranks) {
  return fmt::format("rank{} {}{}", ranks.size() == 1 ? "" : "s",
                     fmt::join(ranks.first(std::min(ranks.size(), kRanksNamed)), ", "),
                     ranks.size() > kRanksNamed ? " and more" : "");
}

}  // namespace

Attempt::Attempt(StagerContext& context, WriterOptions options)
    : context_(context), options_(std::move(options)) {}

bool Attempt::join(uint32_t rank) {
  flags_->is_live = true;
  note_rank(rank);
  departures_.erase(rank);
  return present_.insert(rank).second;
}

void Attempt::note_rank(uint32_t rank) {
  ever_here_.insert(rank);
  flags_->has_first_rank = ever_here_.contains(0);
  flags_->is_all_here = is_all_here();
}

void Attempt::leave(uint32_t rank, uint64_t next_sequence, bool has_died,
                    const std::shared_ptr<Claim>& claim) {
  present_.erase(rank);
  flags_->is_live = is_live();
  has_lost_a_rank_ = has_lost_a_rank_ || has_died;
  departures_[rank] = next_sequence;
  for (auto round = rounds_.lower_bound(next_sequence); round != rounds_.end(); ++round) {
    end_round(round->second, departure_of(rank), true);
  }
  if (claim && !is_all_here()) {
    context_.queues.submit(claim->store().queue(),
                           [claim, save = SaveInfo{options_.attempt, next_sequence}, rank] {
                             StepStore& store = claim->store();
                             post_departure(store.files(), store.control_folder(), save, rank);
                           });
  }
  if (has_lost_a_rank_ && !is_live() && is_all_here()) {
    retry_unreported_failure();
  }
  flush_all();
  if (!is_live()) {
    take_over_commits();
  }
}

// A job that died before it heard of a failed write will save nothing newer. Its last whole save is
// then the only copy of that work, so it is tried again.
void Attempt::retry_unreported_failure() {
  const auto last = std::ranges::find_if(rounds_ | std::views::reverse, [](const auto& entry) {
    return !entry.second.saves.empty() && entry.second.saves.front()->is_complete;
  });
  if (last.base() == rounds_.begin()) {
    return;
  }
  Round& round = last->second;
  const auto can_retry = [&](const auto& save) {
    return save->state() == State::kFailed && save->image() && !save->is_queued() &&
           is_retryable(save->destination, round.refusal->error);
  };
  if (round.refusal && std::ranges::all_of(round.saves, can_retry)) {
    round.refusal.reset();
    std::ranges::for_each(round.saves, &StagedSave::retry);
  }
}

bool Attempt::is_admitted(uint64_t sequence) const {
  const auto round = rounds_.find(sequence);
  return round != rounds_.end() && round->second.is_admitted;
}

const Refusal* Attempt::skipped(uint64_t sequence) const {
  const auto round = rounds_.find(sequence);
  const bool is_skipped =
      round != rounds_.end() && round->second.refusal && round->second.refusal->skipped;
  return is_skipped ? &*round->second.refusal : nullptr;
}

void Attempt::add(const std::shared_ptr<StagedSave>& save, bool is_requested) {
  const uint64_t sequence = save->info.sequence;
  note_rank(save->rank);
  save->may_be_among_best = [weak = weak_from_this(), sequence] {
    const std::shared_ptr<Attempt> self = weak.lock();
    return self && self->may_be_among_best(sequence);
  };
  Round& round = rounds_[sequence];
  std::erase_if(round.saves, [&](const auto& earlier) { return earlier->rank == save->rank; });
  round.saves.push_back(save);
  context_.metrics.staged.Increment();
  context_.metrics.last_staged_time.Set(seconds_since_epoch(save->info));
  if (const StagedSave& first = *round.saves.front();
      !first.destination.is_same_as(save->destination)) {
    refuse(sequence, save->rank,
           {fail(Code::kInvalidArgument,
                 "rank {} saved {} where rank {} saved {}; every rank must make the same saves, to "
                 "one directory",
                 save->rank, save->destination.path().filename(), first.rank,
                 first.destination.path().filename())},
           save->destination);
  } else if (round.saves.size() == options_.world_size) {
    const bool is_whole = std::ranges::none_of(round.saves, [](const auto& part) {
      return !part->image() && part->state() > State::kCommitted;
    });
    for (const auto& part : round.saves) {
      part->is_complete = is_whole;
    }
  }
  for (const auto& [rank, first_missing] : departures_) {
    if (first_missing <= sequence && !round.refusal) {
      round.refusal = departure_of(rank);
    }
  }
  round.is_requested = round.is_requested || is_requested;
  if (round.refusal) {
    end_round(round, *round.refusal, false);
  } else if (round.is_requested || round.is_due) {
    flush(sequence);
  }
  forget_old_rounds();
}

void Attempt::note_rewind() { rewound_after_ = rounds_.empty() ? 0 : rounds_.rbegin()->first; }

// A save is out of the running once `keep_best` other steps are known to beat it. Only this
// attempt's latest line of history is known here, so a save is spared if in doubt.
bool Attempt::may_be_among_best(uint64_t sequence) const {
  if (options_.keep_best == 0 || !options_.ranking || !rounds_.contains(sequence)) {
    return false;
  }
  // A step has the metrics of its lowest rank that gave any, which may be on another node.
  const auto quality_of = [this](const Round& round) -> std::optional<Quality> {
    for (uint32_t rank = 0; rank < options_.world_size; ++rank) {
      const auto save = std::ranges::find(round.saves, rank, &StagedSave::rank);
      if (save == round.saves.end()) {
        return std::nullopt;
      }
      if (!(*save)->info.quality.metrics.empty()) {
        return (*save)->info.quality;
      }
    }
    return Quality();
  };
  const std::optional<Quality> own = quality_of(rounds_.at(sequence));
  const std::optional<double> score = own ? own->score(*options_.ranking) : std::nullopt;
  if (!score) {
    return !own;
  }
  uint64_t better = 0;
  int64_t lowest_step = INT64_MAX;
  for (const auto& [other, round] : rounds_ | std::views::reverse) {
    if (other <= rewound_after_ || round.refusal || !round.is_due || round.saves.empty() ||
        round.saves.front()->info.step >= lowest_step) {
      continue;
    }
    lowest_step = round.saves.front()->info.step;
    const std::optional<double> theirs =
        quality_of(round).value_or(Quality()).score(*options_.ranking);
    // Of two steps that score alike, the newer wins.
    if (theirs && (*theirs < *score || (*theirs == *score && other > sequence)) &&
        std::ranges::all_of(round.saves, &StagedSave::is_sound)) {
      ++better;
    }
  }
  return better < options_.keep_best;
}

void Attempt::refuse(uint64_t sequence, uint32_t rank, const Refusal& refusal,
                     const std::optional<Destination>& where) {
  // The notice goes first, so that no other node finds parts gone without knowing why.
  if (where && !is_all_here()) {
    context_.queues.submit(where->store().queue(),
                           [where, save = SaveInfo{options_.attempt, sequence}, rank, refusal] {
                             post_refusal(where->store().files(), where->notice_folder(), save,
                                          rank, refusal);
                           });
  }
  end_round(rounds_[sequence], refusal, true);
  forget_old_rounds();
}

void Attempt::request(uint64_t sequence) {
  if (const auto found = rounds_.find(sequence); found != rounds_.end()) {
    found->second.is_requested = true;
    flush(sequence);
  }
}

void Attempt::flush(uint64_t sequence) {
  const auto found = rounds_.find(sequence);
  if (found == rounds_.end() || found->second.refusal) {
    return;
  }
  Round& round = found->second;
  round.is_due = true;
  for (const auto& save : round.saves) {
    save->is_due = true;
    if (!save->has_ended() && !behind_since_) {
      behind_since_ = context_.clock.now();
    }
  }
  if (storage_wait_.is_active()) {
    return;
  }
  for (const auto& save : round.saves) {
    if (save->state() == State::kSkipped) {  // Its slot has been reused.
      refuse(sequence, save->rank, Refusal(save->refusal()), save->destination);
      return;
    }
  }
  for (const auto& save : round.saves) {
    if (save->state() == State::kHeld) {
      write(save);
    }
  }
}

void Attempt::write_through(const std::shared_ptr<StagedSave>& save) {
  flush(save->info.sequence);
  if (save->state() == State::kHeld) {
    refuse(save->info.sequence, save->rank, {storage_wait_.cause(), true}, save->destination);
  }
}

void Attempt::flush_all() {
  std::vector<uint64_t> held;
  for (const auto& [sequence, round] : rounds_ | std::views::reverse) {
    if (std::ranges::count(round.saves, State::kHeld, &StagedSave::state) != 0) {
      held.push_back(sequence);
    }
    if (!round.refusal && !round.saves.empty() && round.saves.front()->is_complete) {
      break;
    }
  }
  for (const uint64_t sequence : held | std::views::reverse) {
    flush(sequence);
  }
}

void Attempt::take_over_commits() {
  if (is_all_here()) {
    return;  // The last write of each save commits it.
  }
  for (const auto& [sequence, round] : rounds_) {
    if (round.is_due && !round.refusal) {
      round.flags->takes_over = true;
      poll(sequence);
    }
  }
}

void Attempt::retry_now() {
  if (storage_wait_.is_active()) {
    storage_wait_.end();
    resume();
  }
}

bool Attempt::refresh_stores(const DirectoryView& view) {
  std::set<StepStore*> stores;
  for (const auto& [sequence, round] : rounds_) {
    for (const auto& save : round.saves) {
      if (!save->has_ended() && save->destination.store().identity() == view.identity) {
        stores.insert(&save->destination.store());
      }
    }
  }
  for (StepStore* store : stores) {
    if (store->has_outages()) {
      store->refresh(view);
    }
  }
  return !stores.empty();
}

bool Attempt::has_unfinished_save() const {
  return std::ranges::any_of(rounds_, [](const auto& round) {
    return std::ranges::any_of(
        round.second.saves, [](const auto& save) { return save->image() && !save->has_ended(); });
  });
}

std::vector<std::shared_ptr<StagedSave>> Attempt::saves_under_way(
    std::string_view directory_identity) const {
  std::vector<std::shared_ptr<StagedSave>> saves;
  for (const auto& [sequence, round] : rounds_) {
    std::ranges::copy_if(round.saves, std::back_inserter(saves), [&](const auto& save) {
      return save->is_due && (save->is_queued() || !save->has_ended()) &&
             save->destination.store().identity() == directory_identity;
    });
  }
  return saves;
}

bool Attempt::is_in_outage() const {
  return storage_wait_.is_active() && storage_wait_.cause().code == Code::kOutage &&
         has_unfinished_save();
}

std::optional<Error> Attempt::obstacle() const {
  if (storage_wait_.is_active()) {
    return storage_wait_.cause();
  }
  if (!lagging_ranks_.empty()) {
    return fail(Code::kTimeout, "no part came from {}", name_ranks(lagging_ranks_));
  }
  return std::nullopt;
}

std::optional<Error> Attempt::overdue() const {
  const std::optional<Error> cause = obstacle();
  if (!cause || !behind_since_ || context_.clock.now() - *behind_since_ < options_.commit_timeout) {
    return std::nullopt;
  }
  return within(fmt::format("no step has reached storage for {}; the newest is in memory only",
                            stoker::to_string(context_.clock.now() - *behind_since_)),
                *cause);
}

// A live job is told of a failed write, and can act on it. Nobody is left to tell once it has gone,
// so its step is kept for as long as writing it could still succeed.
bool Attempt::is_retryable(const Destination& destination, const Error& error) const {
  const std::shared_ptr<Claim> claim = destination.claim();
  if (!claim || claim->is_superseded()) {
    return false;
  }
  switch (error.code) {
    case Code::kOutage:
    case Code::kOverloaded:  // The system has refused this stager a descriptor or a thread.
    case Code::kOutOfMemory:
      return true;
    case Code::kStorageError:
    case Code::kPermissionDenied:
    case Code::kAlreadyExists:
    case Code::kTimeout:
      return !is_live();
    default:
      return false;
  }
}

void Attempt::wait_for_storage(const Destination& destination, const Error& error) {
  const auto keeps_waiting = [this, destination](const Error& latest) {
    return (is_live() || has_unfinished_save()) && is_retryable(destination, latest);
  };
  storage_wait_.begin(destination.claim(), error,
                      {keeps_waiting, [self = shared_from_this()] { self->resume(); }});
}

void Attempt::resume() {
  std::vector<uint64_t> unfinished;
  for (const auto& [sequence, round] : rounds_) {
    if (round.is_due && !round.refusal) {
      unfinished.push_back(sequence);
    }
  }
  for (const uint64_t sequence : unfinished) {
    flush(sequence);
    if (rounds_.contains(sequence) && !rounds_[sequence].is_polling) {
      poll(sequence);
    }
  }
  // A newer save may have taken the due step's slot during the outage. Write the newest instead,
  // but only if every rank is on this node: separate nodes might each pick a different one.
  if (is_all_here()) {
    flush_all();
  }
}

void Attempt::write(const std::shared_ptr<StagedSave>& save) {
  const auto self = shared_from_this();
  const std::shared_ptr<RoundFlags> round = rounds_[save->info.sequence].flags;
  if (!is_live()) {
    round->takes_over = true;  // Rank 0's stager may have been lost with the job.
  }
  if (save->info.step < std::exchange(last_written_step_, save->info.step)) {
    flags_->last_step_back = std::max<uint64_t>(flags_->last_step_back, save->info.sequence);
  }
  queue_write(context_, *save, {flags_, round},
              {[self, save, had_stream = save->has_stream()](const Status& status) {
                 self->on_written(save, status, had_stream);
               },
               [self, save](const CommitStatus& status) {
                 self->on_commit_tried(save->destination, save->info.sequence, status);
               }});
}

void Attempt::on_written(const std::shared_ptr<StagedSave>& save, const Status& status,
                         bool had_stream) {
  const uint64_t sequence = save->info.sequence;
  if (status) {
    save->finish_write();
    rounds_[sequence].written_at = context_.clock.now();
    storage_wait_.note_success();
    return;
  }
  const bool waits = is_retryable(save->destination, status.error());
  if (waits) {
    wait_for_storage(save->destination, status.error());
  }
  if (waits && !had_stream) {
    save->postpone();
    return;
  }
  // The save ends here. One that was written through has no slot from which to try again, so after
  // a retryable error it counts as skipped, like a step whose slot is reused during an outage.
  save->abandon_write();
  const Error error = options_.world_size == 1
                          ? status.error()
                          : within(fmt::format("rank {}", save->rank), status.error());
  refuse(sequence, save->rank, {error, waits}, save->destination);
}

void Attempt::on_commit_tried(const Destination& destination, uint64_t sequence,
                              const CommitStatus& status) {
  using enum CommitStatus::State;
  Round& round = rounds_[sequence];
  switch (status.state) {
    case kCommittedNow:
    case kCommitted:
    case kSuperseded:
      for (const auto& save : round.saves) {
        if (save->state() == State::kWritten) {
          commit(*save);
        }
      }
      forget_old_rounds();
      break;
    case kWaiting:
      await_others(sequence, round, status.missing);
      break;
    case kRefused:
      if (!round.saves.empty() && !round.refusal) {
        const std::shared_ptr<StagedSave> save = round.saves.front();
        refuse(sequence, save->rank, status.refusal, save->destination);
      }
      break;
    case kFailed:
    case kUncertain:
      if (is_retryable(destination, status.refusal.error)) {
        wait_for_storage(destination, status.refusal.error);
      } else {
        end_round(round, status.refusal, status.state == kFailed && is_all_here());
      }
      break;
  }
}

// Another node may be unable to reach an object store for a while, which must not fail the job.
bool Attempt::tolerates_delay(const Round& round) const {
  return round.saves.front()->destination.store().has_outages() && is_live();
}

std::optional<Refusal> Attempt::reason_to_give_up(uint64_t sequence, const Round& round,
                                                  std::span<const uint32_t> missing) const {
  // Where a delay is tolerated, the timeout only skips this save, and only once a later one is due.
  const bool has_successor = std::any_of(rounds_.upper_bound(sequence), rounds_.end(),
                                         [](const auto& later) { return later.second.is_due; });
  if (context_.clock.now() - round.written_at < options_.commit_timeout ||
      (tolerates_delay(round) && !has_successor)) {
    return std::nullopt;
  }
  const std::string limit = stoker::to_string(options_.commit_timeout);
  return Refusal{missing.empty() ? fail(Code::kTimeout, "no stager committed it within {}", limit)
                                 : fail(Code::kTimeout,
                                        "no part came from {} within {}; every rank must save the "
                                        "same steps, to one directory",
                                        name_ranks(missing), limit),
                 tolerates_delay(round) || !round.is_requested};
}

// The stagers stand in line by their ranks, so that few of them look while the first is only slow.
// Each also looks before it gives a save up.
bool Attempt::is_time_to_take_over(uint64_t sequence, const Round& round) const {
  const auto place =
      static_cast<int64_t>(std::max<size_t>(*ever_here_.begin() / ever_here_.size(), 1));
  const Duration patience = std::min(context_.lease_time * place, options_.commit_timeout) / 4;
  return context_.clock.now() - std::max(round.written_at, round.parts_sought_at) >= patience ||
         (!round.is_requested && committed_sequence_ > sequence) ||
         reason_to_give_up(sequence, round, {});
}

void Attempt::await_others(uint64_t sequence, Round& round,
                           const std::optional<std::vector<uint32_t>>& missing) {
  // There is no need to poll while a write is queued here, since each write tries the commit.
  if (round.refusal || round.is_polling || round.saves.empty() ||
      std::ranges::any_of(round.saves, &StagedSave::is_queued)) {
    return;
  }
  if (missing) {
    round.parts_sought_at = context_.clock.now();
    // This node flushed the save for its own reasons, and a later one has committed since. The
    // other nodes have moved on, and their parts will not come.
    if (!round.is_requested && !missing->empty() && committed_sequence_ > sequence) {
      end_round(round, {fail(Code::kOverloaded, "other nodes kept that step in memory only"), true},
                true);
      return;
    }
    if (tolerates_delay(round) && round.is_requested && sequence > committed_sequence_) {
      lagging_ranks_ = *missing;
    }
    if (const std::optional<Refusal> refusal = reason_to_give_up(sequence, round, *missing)) {
      // The parts are not removed, since another stager may be committing them at this moment.
      end_round(round, *refusal, false);
      return;
    }
  }
  const Duration waited = context_.clock.now() - round.written_at;
  const Duration pause =
      std::max(std::clamp(waited / 8, kShortestPoll, kLongestPoll),
               flags_->has_first_rank ? Duration() : kPollPausePerRank * world_size());
  round.is_polling = true;
  context_.loop.after(pause, [self = shared_from_this(), sequence] {
    self->rounds_[sequence].is_polling = false;
    self->poll(sequence);
  });
}

void Attempt::poll(uint64_t sequence) {
  const Round& round = rounds_[sequence];
  const auto written = std::ranges::find(round.saves, State::kWritten, &StagedSave::state);
  if (written == round.saves.end()) {
    return;
  }
  if (!flags_->has_first_rank && is_time_to_take_over(sequence, round)) {
    round.flags->takes_over = true;
  }
  const Destination& destination = (*written)->destination;
  // Once this node's part of a later save of the same step is on its way, that one may commit at
  // any time, and must not then be overwritten by this one.
  const bool may_commit =
      std::none_of(rounds_.upper_bound(sequence), rounds_.end(), [&](const auto& later) {
        return later.second.is_due && !later.second.refusal && !later.second.saves.empty() &&
               later.second.saves.front()->destination.is_same_as(destination);
      });
  queue_commit(context_, **written, may_commit, {flags_, round.flags},
               [self = shared_from_this(), destination, sequence](const CommitStatus& status) {
                 self->on_commit_tried(destination, sequence, status);
               });
}

void Attempt::commit(StagedSave& save) {
  save.commit();
  committed_at_ = std::max(committed_at_, save.info.saved_at);
  committed_sequence_ = std::max(committed_sequence_, save.info.sequence);
  behind_since_.reset();
  lagging_ranks_.clear();
  StagerMetrics& metrics = context_.metrics;
  metrics.durable.Increment();
  metrics.time_to_durable.Observe(to_seconds(context_.clock.now() - save.sealed_at));
  metrics.last_durable_time.Set(
      std::max(metrics.last_durable_time.Value(), seconds_since_epoch(save.info)));
  log::debug("rank {} committed {}", save.rank, save.destination.path());
}

void Attempt::end_round(Round& round, const Refusal& refusal, bool discards_parts) {
  if (!round.refusal) {
    round.refusal = refusal;
  }
  for (const auto& save : round.saves) {
    if (save->has_ended()) {
      continue;
    }
    if (discards_parts && save->state() != State::kHeld && !flags_->is_store_away) {
      context_.queues.submit(save->destination.store().queue(),
                             [destination = save->destination, part = save->part()] {
                               discard_part(destination, part);
                             });
    }
    if (round.refusal->skipped) {
      save->refuse(*round.refusal);
      context_.metrics.skipped.Increment();
    } else {
      const std::string what = fmt::format("{} was not saved", save->destination.path());
      save->refuse({within(what, round.refusal->error)});
      context_.metrics.failed.Increment();
      log::error("{}", save->refusal().error.message);
      behind_since_.reset();
    }
  }
}

void Attempt::forget_old_rounds() {
  for (auto entry = rounds_.begin(); entry != rounds_.end();) {
    Round& round = entry->second;
    const bool is_over = std::ranges::all_of(round.saves, &StagedSave::has_ended);
    // A save to a lone folder or file holds a descriptor of its directory, which would keep the
    // volume from being unmounted. So let go of such saves as soon as they end.
    if (is_over && !options_.directory) {
      round.saves.clear();
    }
    const bool is_old = rounds_.rbegin()->first - entry->first > kRoundsRemembered;
    entry = is_over && is_old ? rounds_.erase(entry) : std::next(entry);
  }
}

}  // namespace stoker::checkpoint
