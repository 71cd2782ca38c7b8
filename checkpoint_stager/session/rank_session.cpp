#include "checkpoint_stager/session/rank_session.h"

#include <algorithm>
#include <set>

#include "checkpoint_stager/handover/descriptor_store.h"
#include "checkpoint_stager/memory/slot_memory.h"
#include "checkpoint_stager/save/save_messages.h"
#include "checkpoint_stager/storage/notices.h"
#include "common/catching.h"
#include "common/text.h"
#include "services/contracts/checkpoint/wire.h"

namespace stoker::checkpoint {
namespace {

using State = StagedSave::State;

/// A save up to this size is scanned for NaNs in a few milliseconds. The next save waits for that,
/// so that the warning always comes with the very next save.
constexpr Bytes kSmallSave = mebibytes(16);
constexpr Duration kRecheckPeriod = 250ms;

Error closed() { return fail(Code::kCancelled, "the checkpointer was closed"); }

template <class Reply>
Status offer(const Slot& slot, schema::StagerSlot::Builder description, Reply& reply) {
  description.setId(slot.id);
  description.setLockRefusal(slot.lock_refusal);
  STOKER_ASSIGN(Fd memory, duplicate(slot.memory.descriptor()));
  reply.attach(std::move(memory));
  return {};
}

void write_error(const Error& error, schema::StagerOutcome::Builder out) {
  out.setCode(static_cast<uint16_t>(error.code));
  out.setMessage(error.message);
}

}  // namespace

RankSession::RankSession(StagerContext& context, SlotPool& pool, AttemptTable& attempts,
                         std::shared_ptr<Attempt> attempt, WriterOptions options)
    : context_(context),
      pool_(pool),
      attempts_(attempts),
      attempt_(std::move(attempt)),
      options_(std::move(options)),
      ring_(pool.add_ring(options_, SlotRing::Holder::kSession)) {}

void RankSession::serve(const rpc::Call<schema::StagerClaim>& call) {
  const auto request = call.request();
  std::vector<Fd> descriptors = call.take_descriptors();
  const Result<DirectoryView> view = read_view(request.getDirectory(), descriptors);
  if (!view || !options_.directory) {
    call.fail(view ? fail(Code::kInvalidArgument, "there is no directory to claim") : view.error());
    return;
  }
  if (!store_ || store_->identity() != view->identity) {
    store_ = StepStore::open(context_.files, *view);
  }
  store_->refresh(*view);
  attempts_.flush_departed(*view);
  ClaimTerms terms{request.getRequiredId(), unless_negative<uint64_t>(request.getSeenUntil()),
                   unless_negative<int64_t>(request.getFirstStep())};
  if (const auto earlier = attempts_.find_predecessor(view->identity, options_.attempt);
      earlier && !earlier->must_finish_first && earlier->queue == store_->queue() &&
      terms.seen_until >= earlier->saved_at) {
    terms.predecessor = earlier->attempt;
  }
  const auto claim = std::make_shared<Claim>(store_, options_, std::move(terms),
                                             Claim::Holder::kRank, context_.lease_time);
  keep_lease(context_, claim);
  // It has a queue of its own, so that it does not wait behind an earlier attempt's writes.
  context_.queues.submit(QueueName::unique(), [self = shared_from_this(), call, claim] {
    const Status acquired = catching([&] { return claim->acquire(); });
    if (StepStore& store = claim->store(); acquired && call.request().getResume()) {
      withdraw_departure(store.files(), store.control_folder(), claim->writer().attempt,
                         claim->writer().rank);
    }
    self->context_.loop.post([self, call, claim, acquired] {
      // An outage must not keep the job from saving to memory, so the claim is accepted now and
      // made when the store is back.
      if (acquired || acquired.error().code == Code::kOutage) {
        call.finish(self->accept(claim));
      } else {
        call.fail(
            within(fmt::format("cannot save to {}", claim->store().path()), acquired.error()));
      }
    });
  });
}

Result<rpc::Outgoing<schema::StagerClaim::Reply>> RankSession::accept(
    const std::shared_ptr<Claim>& claim) {
  if (const std::shared_ptr<Claim> unused = has_ended_ ? claim : std::exchange(claim_, claim)) {
    release_claim(context_, unused);
  }
  if (has_ended_) {
    return closed();
  }
  const ClaimTerms terms = claim->terms();
  const Claim::Findings findings = claim->findings();
  was_claim_deferred_ = !claim->is_granted();
  // The job owns the directory again, but what it saved before it had seen a rival's steps must not
  // be restored or written over them.
  for (const auto& [sequence, save] : saves_) {
    const std::shared_ptr<Claim> earlier = save->destination.claim();
    if (save->state() == StagedSave::State::kHeld && earlier &&
        earlier->store().identity() == claim->store().identity() &&
        earlier->terms().seen_until.value_or(UINT64_MAX) < findings.latest_of_others) {
      earlier->mark_superseded();
      attempt_->refuse(sequence, options_.rank,
                       {fail(Code::kAlreadyExists,
                             "another job had saved or rewound there without this one knowing")},
                       save->destination);
    }
  }
  pool_.inherit(*ring_, claim->store().identity());
  if (options_.rank == 0 && !terms.predecessor.empty()) {
    succeed_predecessor(claim);
  }
  if (findings.nan_keys) {
    nans_.start_from(*findings.nan_keys);
  }
  rpc::Outgoing<schema::StagerClaim::Reply> reply;
  reply->setDirectoryId(terms.directory_id);
  reply->setSeenUntil(or_minus_one(terms.seen_until));
  if (!findings.warning.empty()) {
    reply->setWarning(findings.warning);
  }
  return reply;
}

// This is queued behind the predecessor's writes, and ahead of the job's own.
void RankSession::succeed_predecessor(const std::shared_ptr<Claim>& claim) {
  const auto warn_if_stranded = [weak = weak_from_this(), identity = claim->store().identity()] {
    const std::shared_ptr<RankSession> self = weak.lock();
    if (const auto why = self ? self->attempts_.find_stranded_step(identity) : std::nullopt) {
      self->warnings_.push_back(why->message);
    }
  };
  context_.queues.submit(claim->store().queue(), [&loop = context_.loop, claim, warn_if_stranded] {
    claim->take_over();
    loop.post(warn_if_stranded);
  });
}

void RankSession::serve(const rpc::Call<schema::StagerRewind>& call) {
  if (!claim_) {
    call.fail(fail(Code::kInvalidArgument, "a rewind needs a claim"));
    return;
  }
  attempt_->note_rewind();
  context_.queues.submit(claim_->store().queue(), [call, claim = claim_] {
    const Result<uint64_t> at = catching(
        [&] { return claim->rewind(call.request().getStep(), call.request().getNotBefore()); });
    if (!at) {
      call.fail(within(fmt::format("cannot rewind {}", claim->store().path()), at.error()));
      return;
    }
    rpc::Outgoing<schema::StagerRewind::Reply> reply;
    reply->setAt(*at);
    call.reply(std::move(reply));
  });
}

void RankSession::serve(const rpc::Call<schema::StagerRecover>& call) {
  std::vector<Fd> descriptors = call.take_descriptors();
  const Result<DirectoryView> view = read_view(call.request().getDirectory(), descriptors);
  if (!view) {
    call.fail(view.error());
    return;
  }
  const auto claim =
      std::make_shared<Claim>(StepStore::open(context_.files, *view), options_, ClaimTerms(),
                              Claim::Holder::kSuccessor, context_.lease_time);
  keep_lease(context_, claim);
  context_.queues.submit(QueueName::unique(), [call, claim] {
    call.finish(catching([&] { return claim->finish_commits(); }));
  });
}

void RankSession::serve(const rpc::Call<schema::StagerReserve>& call) {
  ring_->below_peak = {call.request().getBelowPeak()};
  ring_->memory_node = call.request().getMemoryNode();
  pool_.inherit(*ring_, call.request().getDirectoryKey());
  pool_.reserve(ring_, {call.request().getSize()}, options_.slots);
  answer_reserve(call);
}

void RankSession::answer_reserve(const rpc::Call<schema::StagerReserve>& call) {
  if (has_ended_) {
    call.fail(closed());
    return;
  }
  if (std::ranges::any_of(ring_->entries, [](const RingEntry& entry) { return !entry.slot; })) {
    context_.slots_changed.await([self = shared_from_this(), call] { self->answer_reserve(call); });
    return;
  }
  rpc::Outgoing<schema::StagerReserve::Reply> reply;
  auto slots = reply->initSlots(static_cast<unsigned>(ring_->entries.size()));
  Status offered;
  for (unsigned i = 0; i < slots.size() && offered; ++i) {
    offered = offer(*ring_->entries[i].slot, slots[i], reply);
  }
  offered ? call.reply(std::move(reply)) : call.fail(offered.error());
}

void RankSession::update_account(Variables::Reader variables) {
  if (store_ && variables.size() != 0 && store_->refresh({.account = read_account(variables)})) {
    attempt_->retry_now();
  }
}

void RankSession::serve(const AcquireCall& call) {
  std::set<uint64_t> pending;
  for (const uint64_t sequence : call.request().getPending()) {
    pending.insert(sequence);
  }
  std::erase_if(saves_, [&](const auto& save) { return !pending.contains(save.first); });
  ring_->below_peak = {call.request().getBelowPeak()};
  ring_->memory_node = call.request().getMemoryNode();
  update_account(call.request().getAccount());
  stop_filling();
  acquiring_ = call;
  acquiring_since_ = context_.clock.now();
  answer_acquire();
}

void RankSession::answer_acquire() {
  if (!acquiring_) {
    return;
  }
  AcquireReply reply;
  const Result<bool> decided = try_grant(*acquiring_, reply);
  if (decided && !*decided) {
    if (!std::exchange(is_awaiting_slots_, true)) {
      context_.slots_changed.await([self = shared_from_this()] {
        self->is_awaiting_slots_ = false;
        self->answer_acquire();
      });
    }
    return;
  }
  const AcquireCall call = *std::exchange(acquiring_, std::nullopt);
  if (!decided) {
    call.fail(within(fmt::format("cannot save {}", rpc::view(call.request().getLabel())),
                     decided.error()));
    return;
  }
  auto held = reply->initHeldSlots(static_cast<unsigned>(ring_->entries.size()));
  for (unsigned i = 0; i < held.size(); ++i) {
    held.set(i, ring_->entries[i].id);
  }
  if (const std::optional<Error> overdue = attempt_->overdue(); overdue && !reply->isClaimFirst()) {
    write_error(*overdue, reply->initOverdue());
  }
  write_outcomes_and_warnings(call.request().getPending(), reply.get());
  call.reply(std::move(reply));
}

Result<bool> RankSession::try_grant(const AcquireCall& call, AcquireReply& reply) {
  using Kind = SlotPool::Offer::Kind;
  const auto request = call.request();
  const uint64_t sequence = request.getSequence();
  if (options_.directory &&
      (!claim_ || claim_->is_lost() || (was_claim_deferred_ && claim_->is_granted()))) {
    reply->setClaimFirst();
    return true;
  }
  while (small_saves_unscanned_ == 0) {
    if (const Refusal* skipped = attempt_->skipped(sequence)) {
      reply->setSkipped(skipped->error.message);
      context_.metrics.skipped.Increment();
      return true;
    }
    SlotPool::Offer offered = request.getWritesThrough()
                                  ? SlotPool::Offer{Kind::kNoRoom}
                                  : pool_.acquire(ring_, {request.getSize()}, options_.slots);
    if (offered.kind == Kind::kFlushFirst) {
      if (offered.save->info.attempt == options_.attempt) {
        attempt_->flush(offered.save->info.sequence);
      }
      if (offered.save->state() != State::kHeld) {
        continue;
      }
      // The save in that slot cannot be flushed, since it is a dead job's or its store is away.
      offered.kind = Kind::kNoRoom;
    }
    // With neither memory nor storage to put the step in, the save can only wait for the store.
    if (offered.kind == Kind::kNoRoom && attempt_->waits_for_storage()) {
      if (const std::optional<Error> overdue = attempt_->overdue();
          overdue || context_.clock.now() - acquiring_since_ > options_.commit_timeout) {
        return overdue.value_or(*attempt_->obstacle());
      }
      if (!std::exchange(has_acquire_timer_, true)) {
        context_.loop.after(kRecheckPeriod, [self = shared_from_this()] {
          self->has_acquire_timer_ = false;
          self->answer_acquire();
        });
      }
      offered.kind = Kind::kWaitForStorage;
    }
    if (offered.kind == Kind::kWaitForStorage && options_.skip_when_behind && claim_ &&
        !attempt_->is_admitted(sequence)) {
      last_sequence_ = std::max(last_sequence_, sequence);
      attempt_->refuse(
          sequence, options_.rank,
          {fail(Code::kOverloaded,
                "step {} was skipped: storage had not finished with rank {}'s earlier steps",
                request.getStep(), options_.rank),
           true},
          Destination(StepDestination{claim_, request.getStep()}));
      context_.slots_changed.notify();  // Other ranks that wait for a slot skip it too.
      if (attempt_->skipped(sequence) != nullptr) {
        continue;
      }
    }
    if (offered.kind == Kind::kSlot) {
      STOKER_TRY(offer(*offered.slot, reply->initSlot(), reply));
    } else if (offered.kind == Kind::kNoRoom) {
      reply->setWriteThrough(offered.reason);
    } else {
      break;
    }
    attempt_->admit(sequence);
    context_.metrics.slot_wait.Observe(to_seconds(context_.clock.now() - acquiring_since_));
    return true;
  }
  return false;
}

void RankSession::stop_filling() {
  if (acquiring_) {
    acquiring_->fail(fail(Code::kCancelled, "the save was given up"));
    acquiring_.reset();
  }
  for (RingEntry& entry : ring_->entries) {
    entry.is_filling = false;
  }
}

void RankSession::serve(const rpc::Call<schema::StagerSeal>& call) { call.finish(stage(call)); }

Status RankSession::stage(const rpc::Call<schema::StagerSeal>& call) {
  const auto seal = call.request();
  if (seal.hasPlan()) {
    plan_ = nullptr;
    STOKER_ASSIGN(plan_, read_plan(seal.getPlan()));
  }
  if (saves_.contains(seal.getSequence())) {
    return {};
  }
  if (!plan_) {
    return fail(Code::kInvalidArgument, "a save needs a plan");
  }
  std::vector<Fd> descriptors = call.take_descriptors();
  STOKER_ASSIGN(const DirectoryView view, read_view(seal.getTarget().getDirectory(), descriptors));
  if (claim_ && claim_->store().identity() != view.identity) {
    return fail(Code::kNotFound, "{} was deleted or replaced", view.path);
  }
  if (claim_ && view.descriptor) {
    claim_->store().refresh(view);
  }
  STOKER_ASSIGN(std::shared_ptr<StagedSave> save,
                read_save(context_, options_, seal, view, claim_));
  save->sealed_by = call.id();
  bool is_inherited = false;
  if (seal.getWritesThrough()) {
    STOKER_ASSIGN(const Plan::Tail tail, plan_->place(read_sizes(seal)));
    if (descriptors.size() != 2) {
      return fail(Code::kOverloaded, "the stager could not take the save's socket and buffer");
    }
    STOKER_ASSIGN(
        std::shared_ptr<PartStream> stream,
        PartStream::open(std::move(descriptors[0]), std::move(descriptors[1]),
                         Bytes{tail.file_size}, options_.commit_timeout, watch_for_nans()));
    stream_ = stream;
    save->take_stream(std::move(stream));
  } else {
    STOKER_ASSIGN(RingEntry* const entry, find_entry(seal, std::move(descriptors)));
    // A resubmitted save may have reached this stager already, through the descriptor store, and
    // its write may be under way. It must not be staged a second time.
    is_inherited = entry != nullptr && entry->save && entry->save->info.same_save(save->info) &&
                   entry->save->state() <= State::kCommitted;
    if (is_inherited) {
      save = entry->save;
    } else if (entry != nullptr) {
      STOKER_ASSIGN(auto image, read_image(entry->slot, plan_, seal));
      save->take_image(std::move(image));
      entry->is_filling = false;
      entry->save = save;
      frame_and_scan(save);
      context_.descriptor_store.keep(*save, options_, call.peer().pid, seal.getDurable());
    } else if (!seal.getDurable()) {
      save->release_slot();
    }
  }
  if (!seal.getResubmitted()) {
    context_.metrics.save_time.Observe(to_seconds(save->sealed_at - acquiring_since_));
  }
  last_save_ = claim_ ? fmt::format("step {}", save->info.step) : save->destination.path().native();
  staged_at_ = std::max(staged_at_, save->info.saved_at);
  last_sequence_ = std::max(last_sequence_, save->info.sequence);
  saves_.emplace(save->info.sequence, save);
  if (!is_inherited) {
    attempt_->add(save, seal.getDurable());
  } else if (seal.getDurable()) {
    attempt_->request(save->info.sequence);
  }
  if (save->has_stream()) {
    attempt_->write_through(save);
  }
  return {};
}

// Finds the slot that a seal names. It returns null for a resubmitted save whose slot is gone or
// reused. That is no error, since an earlier stager may have written the part.
Result<RingEntry*> RankSession::find_entry(SealReader seal, std::vector<Fd> descriptors) {
  if (!seal.getResubmitted()) {
    RingEntry* const entry = ring_->find(seal.getSlot());
    if (entry == nullptr || !entry->is_filling) {
      return fail(Code::kNotFound, "step {} was sealed in a slot that it had not acquired",
                  seal.getStep());
    }
    return entry;
  }
  RingEntry* entry = pool_.move_into(*ring_, seal.getSlot());
  if (entry == nullptr && descriptors.size() == 1) {
    STOKER_ASSIGN(auto slot, adopt_slot(seal.getSlot(), std::move(descriptors[0])));
    entry = &pool_.adopt(*ring_, std::move(slot));
  }
  const bool is_intact = entry != nullptr && entry->slot &&
                         (entry->slot->stamp() == seal.getStamp() ||
                          (entry->save && entry->slot->stamp() == ~seal.getStamp()));
  if (!is_intact && seal.getTarget().isFile()) {
    return fail(Code::kNotFound, "its slot has been freed");
  }
  return is_intact ? entry : nullptr;
}

void RankSession::frame_and_scan(const std::shared_ptr<StagedSave>& save) {
  const unsigned small = save->image()->size() <= kSmallSave ? 1 : 0;
  small_saves_unscanned_ += small;
  save->frame_and_scan([self = shared_from_this(), info = save->info, image = save->image(), small,
                        previous = last_sequence_] {
    self->small_saves_unscanned_ -= small;
    if (std::optional<std::string> warning = self->nans_.compare(info, *image)) {
      self->warnings_.push_back(*std::move(warning));
      // The last step without NaNs may be in memory only, so send it to storage. Do that only if
      // every rank is on this node, since other nodes may see no NaNs and keep their parts in
      // memory.
      if (self->attempt_->is_all_here()) {
        self->attempt_->flush(previous);
      }
    }
  });
}

PartStream::IndexWatcher RankSession::watch_for_nans() {
  return [&loop = context_.loop, weak = weak_from_this()](const std::string& index) {
    if (Result<Part> decoded = decode_index(index)) {
      loop.post([weak, part = *std::move(decoded)] {
        const std::shared_ptr<RankSession> self = weak.lock();
        if (std::optional<std::string> warning = self ? self->nans_.compare(part) : std::nullopt) {
          self->warnings_.push_back(*std::move(warning));
        }
      });
    }
  };
}

std::optional<std::array<Duration, 3>> RankSession::at_risk() const {
  if (!claim_ && (!options_.directory || ring_->entries.empty())) {
    return std::nullopt;
  }
  const auto since = [this](uint64_t saved_at) {
    const Duration safe = std::max<Duration>(Duration(saved_at), opened_at_.time_since_epoch());
    return std::max<Duration>(context_.clock.wall().time_since_epoch() - safe, {});
  };
  const uint64_t committed_at = attempt_->committed_at();
  return std::array{since(staged_at_), since(std::max(committed_at, ring_->replicated_at)),
                    since(committed_at)};
}

void RankSession::serve(const rpc::Call<schema::StagerAbort>& call) {
  const auto request = call.request();
  if (!saves_.contains(request.getSequence())) {
    stop_filling();
    std::vector<Fd> descriptors = call.take_descriptors();
    const Result<Destination> where = [&]() -> Result<Destination> {
      STOKER_ASSIGN(const auto view, read_view(request.getTarget().getDirectory(), descriptors));
      // A notice needs no granted claim, since only this attempt's ranks will read it.
      const auto claim =
          !options_.directory || claim_
              ? claim_
              : std::make_shared<Claim>(StepStore::open(context_.files, view), options_,
                                        ClaimTerms(), Claim::Holder::kPeer, context_.lease_time);
      return read_destination(context_.files, request.getTarget(), view, claim, request.getStep());
    }();
    if (where && options_.directory && !claim_) {
      // The notice goes in the control folder, which may not exist yet if no rank has claimed.
      context_.queues.submit(where->store().queue(), [where, attempt = options_.attempt] {
        (void)where->store().establish_id(attempt);
      });
    }
    last_sequence_ = std::max(last_sequence_, request.getSequence());
    attempt_->refuse(request.getSequence(), options_.rank,
                     {fail(Code::kCancelled, "rank {} gave it up: {}", options_.rank,
                           printable(rpc::view(request.getReason()).substr(0, kMaxKeySize)))},
                     where ? std::optional(*where) : std::nullopt);
    context_.metrics.failed.Increment();
    context_.slots_changed.notify();
  }
  call.reply();
}

void RankSession::serve(const WaitCall& call) {
  const uint64_t until = call.request().getUntil();
  const auto save = saves_.find(until);
  if (until != 0 && save == saves_.end()) {
    call.fail(fail(Code::kNotFound, "the stager never received that save"));
    return;
  }
  update_account(call.request().getAccount());
  attempt_->request(until);
  const uint64_t serial = ++waits_begun_;
  waiting_.emplace(serial, Waiter{call});
  if (until == 0 || save->second->has_ended()) {
    answer_wait(serial);
    return;
  }
  save->second->await_end([weak = weak_from_this(), serial] {
    if (const auto self = weak.lock()) {
      self->answer_wait(serial);
    }
  });
  check_wait_later(serial, std::min(options_.commit_timeout, call.deadline().remaining()));
}

void RankSession::answer_wait(uint64_t serial) {
  if (const auto waiter = waiting_.extract(serial)) {
    const WaitCall& call = waiter.mapped().call;
    if (waiter.mapped().timer) {
      context_.loop.cancel(*waiter.mapped().timer);
    }
    rpc::Outgoing<schema::StagerWait::Reply> reply;
    write_outcomes_and_warnings(call.request().getPending(), reply.get());
    call.reply(std::move(reply));
  }
}

// Fails a wait that has lasted for the commit timeout, but only if the attempt has met an obstacle.
// Storage that is merely slow is waited for without limit.
void RankSession::check_wait_later(uint64_t serial, Duration wait) {
  waiting_.at(serial).timer = context_.loop.after(wait, [self = shared_from_this(), serial] {
    const WaitCall call = self->waiting_.at(serial).call;
    const std::optional<Error> obstacle = self->attempt_->obstacle();
    const auto save = self->saves_.find(call.request().getUntil());
    if (call.abandoned()) {
      self->waiting_.erase(serial);
    } else if (obstacle && save != self->saves_.end()) {
      self->waiting_.erase(serial);
      call.fail(
          within(fmt::format("step {} is still not in storage after {}", save->second->info.step,
                             stoker::to_string(self->options_.commit_timeout)),
                 *obstacle));
    } else {
      self->check_wait_later(serial, kRecheckPeriod);
    }
  });
}

template <class Reply>
void RankSession::write_outcomes_and_warnings(capnp::List<uint64_t>::Reader pending, Reply reply) {
  std::vector<StagedSave*> ended;
  for (const uint64_t sequence : pending) {
    if (const auto save = saves_.find(sequence);
        save != saves_.end() && save->second->has_ended()) {
      ended.push_back(save->second.get());
    }
  }
  auto outcomes = reply.initOutcomes(static_cast<unsigned>(ended.size()));
  for (unsigned i = 0; i < outcomes.size(); ++i) {
    ended[i]->was_reported = true;
    outcomes[i].setSequence(ended[i]->info.sequence);
    if (ended[i]->state() != State::kCommitted) {
      write_error(ended[i]->refusal().error, outcomes[i]);
      outcomes[i].setSkipped(ended[i]->state() == State::kSkipped);
    }
  }
  auto warnings = reply.initWarnings(static_cast<unsigned>(warnings_.size()));
  for (unsigned i = 0; const std::string& warning : std::exchange(warnings_, {})) {
    warnings.set(i++, warning);
  }
}

void RankSession::end(Ending ending, Fd success_pipe) {
  has_ended_ = true;
  if (const std::shared_ptr<PartStream> stream = stream_.lock()) {
    stream->hang_up();
  }
  attempt_->leave(options_.rank, last_sequence_ + 1, ending == Ending::kDied,
                  ending == Ending::kFinished ? nullptr : claim_);
  if (claim_) {
    release_claim(context_, claim_);
  }
  // A rank that has saved nothing keeps the slots that it inherited for the next restart.
  ring_->is_unwanted = ending == Ending::kFinished && plan_;
  ring_->success_pipe = std::move(success_pipe);
  pool_.orphan(*ring_);
  if (acquiring_) {
    std::exchange(acquiring_, std::nullopt)->fail(closed());
  }
  while (!waiting_.empty()) {
    answer_wait(waiting_.begin()->first);
  }
}

}  // namespace stoker::checkpoint
