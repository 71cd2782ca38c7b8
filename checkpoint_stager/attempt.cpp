#include "checkpoint_stager/attempt.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "checkpoint_stager/notices.h"
#include "checkpoint_stager/part_writer.h"
#include "services/host/log.h"
#include "services/host/trace.h"
#include "services/object_store/url.h"

namespace stoker::checkpoint {
namespace {

using Phase = Staged::Phase;

constexpr Duration kShortestPoll = 10ms;
constexpr Duration kLongestPoll = 1s;
/// How far one rank may lag another and still hear at once that a save was refused.
constexpr uint64_t kRoundsRemembered = 256;
constexpr size_t kRanksNamed = 16;

double seconds_since_epoch(const SaveInfo& info) { return to_seconds(Duration(info.saved_at)); }

std::string name_ranks(std::span<const uint32_t> ranks) {
  return fmt::format("rank{} {}{}", ranks.size() == 1 ? "" : "s",
                     fmt::join(ranks.first(std::min(ranks.size(), kRanksNamed)), ", "),
                     ranks.size() > kRanksNamed ? " and more" : "");
}

}  // namespace

Attempt::Attempt(Workshop& workshop, WriterOptions options)
    : workshop_(workshop), options_(std::move(options)) {}

SaveInfo Attempt::name(uint64_t sequence) const { return {options_.attempt, sequence}; }

bool Attempt::join(uint32_t rank) {
  is_live_ = true;
  ever_joined_.insert(rank);
  departures_.erase(rank);
  return present_.insert(rank).second;
}

void Attempt::leave(uint32_t rank, uint64_t next_sequence, const Path& notices) {
  present_.erase(rank);
  is_live_ = !present_.empty();
  departures_[rank] = next_sequence;
  for (auto round = rounds_.lower_bound(next_sequence); round != rounds_.end(); ++round) {
    end_round(round->second, departure_of(rank), true);
  }
  if (!notices.empty() && !is_all_here()) {
    workshop_.lanes.submit(notices.parent_path(),
                           [&files = workshop_.files, notices, save = name(next_sequence), rank] {
                             post_departure(files, notices, save, rank);
                           });
  }
}

bool Attempt::is_admitted(uint64_t sequence) const {
  const auto round = rounds_.find(sequence);
  return round != rounds_.end() && round->second.admitted;
}

const Refusal* Attempt::skipped(uint64_t sequence) const {
  const auto round = rounds_.find(sequence);
  const bool is_skipped =
      round != rounds_.end() && round->second.refusal && round->second.refusal->skipped;
  return is_skipped ? &*round->second.refusal : nullptr;
}

void Attempt::add(const std::shared_ptr<Staged>& save, bool durable) {
  const uint64_t sequence = save->info.sequence;
  Round& round = rounds_[sequence];
  std::erase_if(round.saves, [&](const auto& earlier) { return earlier->rank == save->rank; });
  round.saves.push_back(save);
  workshop_.instruments.staged.Increment();
  workshop_.instruments.last_staged_time.Set(seconds_since_epoch(save->info));
  if (const Staged& first = *round.saves.front();
      first.destination.target != save->destination.target) {
    refuse(sequence, save->rank,
           {fail(Code::kInvalidArgument,
                 "rank {} saved {} where rank {} saved {}; every rank must make the same saves",
                 save->rank, save->destination.target.filename(), first.rank,
                 first.destination.target.filename())},
           save->destination);
  } else if (round.saves.size() == options_.world_size) {
    const bool whole = std::ranges::none_of(round.saves, [](const auto& part) {
      return !part->image && part->phase == Phase::kRefused;
    });
    for (const auto& part : round.saves) {
      part->complete = whole;
    }
  }
  for (const auto& [rank, first_missing] : departures_) {
    if (first_missing <= sequence && !round.refusal) {
      round.refusal = departure_of(rank);
    }
  }
  if (round.refusal) {
    end_round(round, *round.refusal, false);
  } else if (durable || round.to_storage) {
    flush(sequence);
  }
  forget_old_rounds();
}

void Attempt::refuse(uint64_t sequence, uint32_t rank, const Refusal& refusal,
                     const std::optional<Destination>& where) {
  // The notice goes first, so that no other node finds parts gone without knowing why.
  if (where && !is_all_here()) {
    workshop_.lanes.submit(where->parent(),
                           [&files = workshop_.files, where, save = name(sequence), rank, refusal] {
                             post_refusal(files, where->notice_directory(), save, rank, refusal);
                           });
  }
  end_round(rounds_[sequence], refusal, true);
  forget_old_rounds();
}

void Attempt::flush(uint64_t sequence) {
  const auto found = rounds_.find(sequence);
  if (found == rounds_.end() || found->second.refusal) {
    return;
  }
  Round& round = found->second;
  round.to_storage = true;
  if (outage_.is_on()) {
    return;
  }
  for (const auto& save : round.saves) {
    if (save->phase == Phase::kRefused) {  // Its slot has been reused.
      refuse(sequence, save->rank, Refusal(save->refusal), save->destination);
      return;
    }
  }
  for (const auto& save : round.saves) {
    if (save->phase == Phase::kHeld) {
      write(save);
    }
  }
}

void Attempt::flush_all() {
  std::vector<uint64_t> held;
  for (const auto& [sequence, round] : rounds_ | std::views::reverse) {
    if (std::ranges::any_of(round.saves,
                            [](const auto& save) { return save->phase == Phase::kHeld; })) {
      held.push_back(sequence);
    }
    if (!round.refusal && !round.saves.empty() && round.saves.front()->complete) {
      break;
    }
  }
  for (const uint64_t sequence : held | std::views::reverse) {
    flush(sequence);
  }
}

void Attempt::flush_now() {
  if (outage_.is_on()) {
    outage_.forget();
    resume();
  }
  flush_all();
}

std::optional<Error> Attempt::hindrance(uint64_t sequence) const {
  const auto round = rounds_.find(sequence);
  if (outage_.is_on()) {
    return Error{Code::kStorageError, outage_.cause().message};
  }
  if (s3::is_url(options_.directory) && round != rounds_.end() && !round->second.missing.empty()) {
    return fail(Code::kTimeout, "no part came from {}", name_ranks(round->second.missing));
  }
  return std::nullopt;
}

bool Attempt::sit_out(const Destination& destination, const Error& error) {
  if (!s3::is_outage(destination.target, error)) {
    return false;
  }
  const auto has_work = [this] {
    return is_live_ || std::ranges::any_of(rounds_, [](const auto& round) {
             return std::ranges::any_of(round.second.saves, [](const auto& save) {
               return save->image && !save->ended();
             });
           });
  };
  outage_.begin(destination, error, {has_work, [self = shared_from_this()] { self->resume(); }});
  return true;
}

void Attempt::resume() {
  std::vector<uint64_t> unfinished;
  for (const auto& [sequence, round] : rounds_) {
    if (round.to_storage && !round.refusal) {
      unfinished.push_back(sequence);
    }
  }
  for (const uint64_t sequence : unfinished) {
    flush(sequence);
    if (rounds_.contains(sequence) && !rounds_[sequence].polling) {
      poll(sequence);
    }
  }
  // The step that was due may have been replaced. Nodes could not agree on another.
  if (is_all_here()) {
    flush_all();
  }
}

void Attempt::write(const std::shared_ptr<Staged>& save) {
  save->phase = Phase::kWriting;
  save->in_lane = true;
  workshop_.instruments.pending_writes.Increment();
  workshop_.lanes.submit(
      save->destination.parent(),
      [this, self = shared_from_this(), save, image = save->image, info = save->info,
       rank = save->rank, resubmitted = save->resubmitted, request = save->sealed_by,
       destination = save->destination]() mutable {
        const bool is_archive = image && image->is_archive();
        const Bytes size = image ? image->size() : Bytes{};
        const trace::Span span("write", request, destination.target.native());
        Status status;
        if (outage_.is_on()) {
          status = Error{Code::kOutage, "the store is away"};
        } else if (image) {
          status = is_archive ? write_archive(workshop_.files, destination.target, info, *image)
                              : write_part(workshop_.files, destination, info, rank, *image,
                                           Author::kOwnStager);
        }
        image = nullptr;
        if (!status && s3::is_outage(destination.target, status.error())) {
          outage_.suspect();
        }
        workshop_.loop.post([self, save, status, size, is_archive] {
          self->on_written(save, status, size);
          if (status && is_archive) {
            self->on_standing(save->info.sequence, {Standing::State::kCommittedNow});
          }
        });
        if (status && !is_archive) {
          advance(destination, info, {.rank = rank, .is_live = !resubmitted});
        }
      });
}

void Attempt::on_written(const std::shared_ptr<Staged>& save, const Status& status, Bytes size) {
  save->in_lane = false;
  workshop_.instruments.pending_writes.Decrement();
  if (status) {
    workshop_.instruments.written_bytes.Increment(static_cast<double>(size.count));
    rounds_[save->info.sequence].written_at = workshop_.clock.now();
    outage_.note_success();
    if (save->phase == Phase::kWriting) {
      save->phase = Phase::kWritten;
    }
  } else if (sit_out(save->destination, status.error())) {
    if (save->phase == Phase::kWriting) {
      save->phase = Phase::kHeld;
    }
  } else {
    const Error error = options_.world_size == 1
                            ? status.error()
                            : within(fmt::format("rank {}", save->rank), status.error());
    refuse(save->info.sequence, save->rank, {error}, save->destination);
  }
  workshop_.changed();
}

void Attempt::advance(const Destination& destination, const SaveInfo& info, Committer committer) {
  FileSystem& files = workshop_.files;
  const auto clean = [&](const Status& status) {
    if (!status && status.error().code != Code::kNotFound) {
      log::warning("cannot remove old checkpoints: {}", status.error().message);
      workshop_.instruments.cleanup_errors.Increment();
    }
  };
  committer.is_live = committer.is_live && is_live_;
  const trace::Span span("commit");
  const Standing standing = outage_.is_on()
                                ? Standing{.state = Standing::State::kUncertain,
                                           .refusal = {{Code::kOutage, "the store is away"}}}
                                : advance_commit(files, destination, info, committer);
  // Another node's notice of a skip has the same code.
  const bool is_outage = standing.state != Standing::State::kRefused &&
                         s3::is_outage(destination.target, standing.refusal.error);
  if (is_outage) {
    outage_.suspect();
  }
  const bool tidies = standing.state == Standing::State::kCommittedNow;
  if (standing.state == Standing::State::kSuperseded) {
    discard_part(files, destination, info, committer.rank);
  }
  if (tidies) {
    clean(remove_replaced(files, destination.target, info, standing.replaced, is_live_));
  }
  if (tidies && !destination.stands_alone()) {
    clean(prune(files, destination.parent(), {options_.keep, options_.keep_every}));
    if (is_live_ && !has_swept_.exchange(true)) {
      clean(remove_abandoned(files, destination.parent(), info.attempt));
    }
  }
  workshop_.loop.post([=, self = shared_from_this(), sequence = info.sequence] {
    if (is_outage) {
      self->sit_out(destination, standing.refusal.error);
    } else {
      self->on_standing(sequence, standing);
    }
  });
  if (tidies && !destination.stands_alone()) {
    clean(empty_trash(files, destination.parent()));
    if (is_live_) {
      remove_stale_notices(files, destination.notice_directory(), info);
    }
  }
}

void Attempt::on_standing(uint64_t sequence, const Standing& standing) {
  using enum Standing::State;
  Round& round = rounds_[sequence];
  switch (standing.state) {
    case kCommittedNow:
    case kCommitted:
    case kSuperseded:
      for (const auto& save : round.saves) {
        if (save->phase == Phase::kWritten) {
          commit(*save);
        }
      }
      break;
    case kWaiting:
      await_others(sequence, round, standing.missing);
      break;
    case kRefused:
      if (!round.saves.empty() && !round.refusal) {
        const std::shared_ptr<Staged> save = round.saves.front();
        refuse(sequence, save->rank, standing.refusal, save->destination);
      }
      break;
    case kCommitFailed:
    case kUncertain:
      end_round(round, standing.refusal, standing.state == kCommitFailed && is_all_here());
      break;
  }
  workshop_.changed();
}

void Attempt::await_others(uint64_t sequence, Round& round, const std::vector<uint32_t>& missing) {
  // A write that is still queued here looks again when it ends.
  if (round.refusal || round.polling ||
      std::ranges::any_of(round.saves, [](const auto& save) { return save->in_lane; })) {
    return;
  }
  const Duration waited = workshop_.clock.now() - round.written_at;
  round.missing = missing;
  // Another host may be sitting out an outage of its own, which must not fail this one's job.
  const bool is_patient = s3::is_url(options_.directory) && is_live_;
  const bool has_successor = std::any_of(rounds_.upper_bound(sequence), rounds_.end(),
                                         [](const auto& later) { return later.second.to_storage; });
  if (waited >= options_.commit_timeout && (!is_patient || has_successor)) {
    // The parts stay: another stager may be committing them at this moment.
    const std::string limit = stoker::to_string(options_.commit_timeout);
    end_round(round,
              {missing.empty() ? fail(Code::kTimeout, "no stager committed it within {}", limit)
                               : fail(Code::kTimeout,
                                      "no part came from {} within {}; every rank must save the "
                                      "same steps, to one directory",
                                      name_ranks(missing), limit),
               is_patient},
              false);
    return;
  }
  round.polling = true;
  workshop_.loop.after(std::clamp(waited / 8, kShortestPoll, kLongestPoll),
                       [self = shared_from_this(), sequence] { self->poll(sequence); });
}

void Attempt::poll(uint64_t sequence) {
  Round& round = rounds_[sequence];
  round.polling = false;
  const auto written = std::ranges::find(round.saves, Phase::kWritten, &Staged::phase);
  if (written == round.saves.end()) {
    return;
  }
  const Staged& save = **written;
  // Once this node's part of a later save of the same step is on its way, that one may commit at
  // any time, and must not then be overwritten by this one.
  const bool may_commit =
      std::none_of(rounds_.upper_bound(sequence), rounds_.end(), [&](const auto& later) {
        return later.second.to_storage && !later.second.saves.empty() &&
               later.second.saves.front()->destination.target == save.destination.target;
      });
  workshop_.lanes.submit(
      save.destination.parent(),
      [self = shared_from_this(), destination = save.destination, info = save.info,
       committer = Committer{save.rank, may_commit, !save.resubmitted}] {
        self->advance(destination, info, committer);
      });
}

void Attempt::commit(Staged& save) {
  save.phase = Phase::kCommitted;
  save.complete = true;
  committed_at_ = std::max(committed_at_, save.info.saved_at);
  if (save.image) {
    save.image->slot().set_stamp(~save.image->slot().stamp());
  }
  Instruments& instruments = workshop_.instruments;
  instruments.durable.Increment();
  instruments.time_to_durable.Observe(to_seconds(workshop_.clock.now() - save.sealed_at));
  instruments.last_durable_time.Set(
      std::max(instruments.last_durable_time.Value(), seconds_since_epoch(save.info)));
  log::debug("rank {} committed {}", save.rank, save.destination.target);
}

void Attempt::end_round(Round& round, const Refusal& refusal, bool discard_parts) {
  if (!round.refusal) {
    round.refusal = refusal;
  }
  for (const auto& save : round.saves) {
    if (save->ended()) {
      continue;
    }
    if (discard_parts && save->phase != Phase::kHeld) {
      discard(*save);
    }
    save->phase = Phase::kRefused;
    save->refusal = *round.refusal;
    if (save->refusal.skipped) {
      workshop_.instruments.skipped.Increment();
    } else {
      save->refusal.error =
          within(fmt::format("{} was not saved", save->destination.target), save->refusal.error);
      workshop_.instruments.failed.Increment();
      log::error("{}", save->refusal.error.message);
    }
  }
}

void Attempt::discard(const Staged& save) {
  workshop_.lanes.submit(save.destination.parent(),
                         [&files = workshop_.files, destination = save.destination,
                          info = save.info, rank = save.rank] {
                           // A resubmitted save may have been committed by an earlier stager.
                           const auto manifest = read_manifest(files, destination.target);
                           if (manifest ? !manifest->save.same_save(info)
                                        : !s3::is_outage(destination.target, manifest.error())) {
                             discard_part(files, destination, info, rank);
                           }
                         });
}

void Attempt::forget_old_rounds() {
  for (auto round = rounds_.begin(); rounds_.rbegin()->first - round->first > kRoundsRemembered;) {
    const bool is_over = std::ranges::all_of(round->second.saves, &Staged::ended);
    round = is_over ? rounds_.erase(round) : std::next(round);
  }
}

}  // namespace stoker::checkpoint
