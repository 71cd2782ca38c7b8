#include "checkpoint_stager/storage/claim.h"

#include <algorithm>

#include "checkpoint_stager/storage/commit.h"
#include "common/catching.h"
#include "services/contracts/checkpoint/control_files.h"
#include "services/contracts/checkpoint/settled_steps.h"
#include "services/host/log.h"

namespace stoker::checkpoint {
namespace {

using Verdict = LeaseWatch::Verdict;

constexpr size_t kMostRewindsKept = 1000;

Error deleted(const Path& directory) {
  return fail(Code::kNotFound, "{} was deleted or replaced", directory);
}

Error taken(const Lease& lease) {
  return fail(Code::kAlreadyExists,
              "another job is saving there, through {}; stop it or close its checkpointer, or use "
              "another directory",
              lease.holder());
}

}  // namespace

Claim::Claim(std::shared_ptr<StepStore> store, WriterOptions writer, ClaimTerms terms,
             Holder holder, Duration lease_time)
    : store_(std::move(store)),
      writer_(std::move(writer)),
      holder_(holder),
      lease_time_(lease_time),
      lease_(*store_, writer_.attempt, lease_time),
      has_rank_(holder == Holder::kRank),
      is_granted_(holder == Holder::kPeer),
      terms_(std::move(terms)) {}

ClaimTerms Claim::terms() const {
  const std::scoped_lock lock(mutex_);
  return terms_;
}

Retention Claim::retention() const {
  return {writer_.keep,    writer_.keep_every, writer_.attempt, terms().seen_until.value_or(0),
          writer_.ranking, writer_.keep_best};
}

Claim::Findings Claim::findings() const {
  const std::scoped_lock lock(mutex_);
  return findings_;
}

// While a job runs, rank 0 holds one lease for all of it, however many nodes it has. Once the job
// has gone, each node holds one while it writes, so that a restart elsewhere waits for the job's
// last step.
HeldLease::Purpose Claim::lease_purpose() const {
  using enum HeldLease::Purpose;
  if (is_contending_) {
    return has_rank_ ? kSaving : kFinishing;
  }
  if (!is_granted_ || is_lost_ || holder_ == Holder::kPeer) {
    return kNone;
  }
  if (has_rank_) {
    return writer_.rank == 0 ? kSaving : kNone;
  }
  return writes_ > 0 ? kFinishing : kNone;
}

bool Claim::needs_lease_updates() const {
  return lease_.is_held() || lease_purpose() != HeldLease::Purpose::kNone;
}

Status Claim::update_lease() {
  return lease_.update([this] { return lease_purpose(); });
}

Status Claim::track_loss(Status outcome) {
  const Code code = outcome ? Code::kInternal : outcome.error().code;
  if (outcome || code == Code::kAlreadyExists || code == Code::kNotFound) {
    is_lost_ = !outcome;
  }
  return outcome;
}

// Only rank 0 becomes the owner. The other ranks just make sure that they do not write into another
// job's run.
Status Claim::acquire() {
  return take_directory(writer_.rank == 0, Caller::kAlone, terms().predecessor);
}

void Claim::take_over() {
  if (has_rank_ && is_granted_ && !catching([this] { return check_may_commit(); })) {
    is_lost_ = true;
  }
}

Status Claim::check_id() {
  STOKER_ASSIGN(const std::string id, read_directory_id(store_->files(), store_->path()));
  return id == terms().directory_id ? Status() : deleted(store_->path());
}

Status Claim::check(bool is_commit) {
  if (!is_granted_) {
    STOKER_TRY(take_directory(writer_.rank == 0, Caller::kInQueue, terms().predecessor));
  }
  if (const Status same = check_id(); !same) {
    return track_loss(same);
  }
  STOKER_ASSIGN(const std::string owner, read_owner(store_->files(), store_->path()));
  if (owner == writer_.attempt) {
    return track_loss({});
  }
  if (holder_ == Holder::kPeer) {
    return track_loss(fail(Code::kAlreadyExists, "another job has taken over {}", store_->path()));
  }
  const bool speaks_for_job = is_commit || writer_.rank == 0;
  if (const std::scoped_lock lock(mutex_); !speaks_for_job && owner == owner_when_granted_) {
    return {};  // Rank 0 has yet to make its claim.
  }
  return take_directory(speaks_for_job, Caller::kInQueue);
}

Status Claim::take_directory(bool speaks_for_job, Caller caller, std::string_view spared_owner) {
  const std::scoped_lock taking(taking_);
  FileSystem& files = store_->files();
  const Status outcome = [&]() -> Status {
    if (terms().directory_id.empty()) {
      STOKER_ASSIGN(std::string id, store_->establish_id(writer_.attempt));
      const std::scoped_lock lock(mutex_);
      terms_.directory_id = std::move(id);
    } else {
      STOKER_TRY(check_id());
    }
    STOKER_TRY(wait_for_rivals(speaks_for_job, caller));
    STOKER_ASSIGN(const std::string owner, read_owner(files, store_->path()));
    STOKER_ASSIGN(const Listing listing, list_for_terms(speaks_for_job, owner));
    STOKER_TRY(check_steps(listing));
    if (speaks_for_job && owner != writer_.attempt && (owner.empty() || owner != spared_owner)) {
      // Commit the last owner's finished steps now, since its uncommitted parts count as abandoned
      // once the owner has changed.
      STOKER_TRY(commit_written_steps(*store_, listing));
      STOKER_TRY(pass_on_settled_steps(files, store_->path(), owner, writer_.attempt));
      STOKER_TRY(files.replace(store_->control_folder() / kOwnerName,
                               bytes_of(writer_.attempt + "\n"), Durability::kSynced));
    }
    const std::scoped_lock lock(mutex_);
    owner_when_granted_ = owner;
    is_granted_ = true;
    return {};
  }();
  const Status noted = track_loss(outcome);
  is_contending_ = false;
  // A failure here is harmless, since the next renewal tries again.
  (void)update_lease();
  return noted;
}

// A job writes its own lease and then looks for others', so two can never both get in. If two write
// theirs at once, the one with the higher attempt id withdraws.
Status Claim::wait_for_rivals(bool takes_lease, Caller caller) {
  FileSystem& files = store_->files();
  LeaseWatch watch(files, store_->path(), writer_.attempt, terms().predecessor);
  const Instant began = SystemClock().now();
  for (;;) {
    STOKER_ASSIGN(const std::string owner, read_owner(files, store_->path()));
    if (owner == writer_.attempt) {
      return {};
    }
    STOKER_ASSIGN(auto rivals, watch.observe());
    const Duration waited = SystemClock().now() - began;
    for (const auto& [path, lease, verdict] : rivals) {
      if (verdict == Verdict::kLapsed && takes_lease) {
        STOKER_TRY(files.remove(path));
      }
      if (verdict == Verdict::kLapsed && waited >= lease.term) {
        const std::scoped_lock lock(mutex_);
        findings_.warning =
            fmt::format("waited {} to take over {} from {}, which has fallen silent",
                        stoker::to_string(waited), store_->path(), lease.holder());
        log::warning("{}", findings_.warning);
      }
      // This stager's own writes may be queued behind the caller, and would then never finish.
      const bool will_finish = lease.is_finishing && waited <= writer_.commit_timeout &&
                               !(caller == Caller::kInQueue && lease.is_of_this_process());
      if (verdict == Verdict::kLive && !will_finish) {
        return taken(lease);
      }
    }
    std::erase_if(rivals, [](const auto& rival) { return rival.verdict == Verdict::kLapsed; });
    if (rivals.empty() && (is_contending_ || !takes_lease)) {
      return {};
    }
    if (rivals.empty() || rivals.front().path.filename() < writer_.attempt) {
      is_contending_ = rivals.empty();
      STOKER_TRY(update_lease());
    }
    if (!rivals.empty()) {
      LeaseWatch::pause(rivals.front().lease);
    }
  }
}

// A step's folder has files of every rank, so all ranks together must not list it. Where rank 0
// will look, or has looked, for all that manifests do not show, the others read only those.
Result<Listing> Claim::list_for_terms(bool speaks_for_job, std::string_view owner) const {
  using enum ListingScope::Depth;
  const std::optional<uint64_t> seen_until = terms().seen_until;
  const bool is_shallow = !speaks_for_job && (seen_until || owner == writer_.attempt);
  STOKER_ASSIGN(Listing listing,
                list_directory(store_->files(), store_->path(), StepNames::kOwn,
                               ListingScope::recent(is_shallow ? kManifests : kIndexes)));
  // Such a step is both newer and higher than any that was omitted, so those change nothing.
  const auto is_recent_of_others = [&](const Step& step) {
    return step.save.attempt != writer_.attempt && step.save.saved_at > listing.settled.newest_at;
  };
  // A manifest that seems to break the terms may be one whose step stock DCP has overwritten.
  const bool is_in_doubt =
      is_shallow && seen_until && latest_change(listing, writer_.attempt) > *seen_until;
  if (!is_in_doubt &&
      (listing.omitted.empty() || std::ranges::any_of(listing.steps, is_recent_of_others))) {
    return listing;
  }
  return list_directory(store_->files(), store_->path(), StepNames::kOwn);
}

Status Claim::check_steps(const Listing& listing) {
  const std::scoped_lock lock(mutex_);
  const uint64_t latest = latest_change(listing, writer_.attempt);
  findings_.latest_of_others = latest;
  for (const Step& step : listing.steps) {
    if (step.status == StepStatus::kUnreadable) {
      return within(fmt::format("cannot tell what step {} holds", step.save.step), *step.problem);
    }
    if (step.save.attempt == writer_.attempt || step.status == StepStatus::kIncomplete) {
      continue;
    }
    if (terms_.seen_until && step.save.saved_at > *terms_.seen_until) {
      is_superseded_ = true;
      return fail(Code::kAlreadyExists,
                  "another job has saved step {} there since this one last looked; restore again "
                  "to go on from it, or use another directory",
                  step.save.step);
    }
  }
  if (terms_.seen_until && latest > *terms_.seen_until) {
    is_superseded_ = true;
    return fail(
        Code::kAlreadyExists,
        "it has been rewound since this job last looked; restore again to go on from there");
  }
  int64_t highest = -1;
  for (const Step& step : listing.steps) {
    if (step.save.attempt != writer_.attempt && step.status != StepStatus::kIncomplete) {
      highest = std::max(highest, step.save.step);
    }
  }
  if (!terms_.seen_until && terms_.first_step && *terms_.first_step <= highest) {
    is_superseded_ = true;
    return fail(Code::kAlreadyExists,
                "it already holds step {}, and this job began at step {}; restore from it first, "
                "use another directory, or open the checkpointer with overwrite on",
                highest, *terms_.first_step);
  }
  terms_.seen_until = terms_.seen_until.value_or(latest);
  const auto sound = std::ranges::find_if(
      listing.steps, [](const Step& step) { return step.readable() && !step.nans.has_diverged; });
  if (sound != listing.steps.end() && sound->nans.is_known) {
    findings_.nan_keys = sound->nans.keys;
  }
  return {};
}

Status Claim::finish_commits() {
  const std::scoped_lock taking(taking_);
  const Status outcome = [&]() -> Status {
    STOKER_TRY(store_->establish_id(writer_.attempt));
    STOKER_TRY(wait_for_rivals(true, Caller::kAlone));
    STOKER_ASSIGN(const Listing listing, list_directory(store_->files(), store_->path(),
                                                        StepNames::kOwn, ListingScope::recent()));
    return commit_written_steps(*store_, listing);
  }();
  is_contending_ = false;
  (void)update_lease();
  return outcome;
}

Result<uint64_t> Claim::rewind(int64_t step, uint64_t not_before) {
  STOKER_TRY(check_may_commit());
  STOKER_ASSIGN(Listing listing, list_directory(store_->files(), store_->path(), StepNames::kAny));
  uint64_t at = std::max(not_before, latest_change(listing) + 1);
  uint64_t oldest = at;
  bool is_stored = false;
  for (const Step& found : listing.steps) {
    const bool is_foreign = found.status == StepStatus::kForeign;
    if (found.readable() || is_foreign) {
      at = std::max(at, found.modified_at);
      oldest = std::min(oldest, is_foreign ? found.modified_at : found.save.saved_at);
      is_stored = is_stored || found.save.step == step;
    }
  }
  if (!is_stored) {
    return fail(Code::kNotFound, "step {} is not in storage", step);
  }
  // A rewind that is older than every step can no longer affect any, so it is dropped.
  std::vector<Rewind>& rewinds = listing.rewinds;
  std::erase_if(rewinds, [&](const Rewind& earlier) { return earlier.at < oldest; });
  rewinds.erase(rewinds.begin(), rewinds.end() - std::min(rewinds.size(), kMostRewindsKept));
  rewinds.push_back({step, at, writer_.attempt});
  STOKER_TRY(store_->files().replace(store_->control_folder() / kRewindsName,
                                     bytes_of(encode_rewinds(rewinds)), Durability::kSynced));
  return at;
}

}  // namespace stoker::checkpoint
