#include "services/client/checkpoint/writer.h"

#include <unistd.h>

#include <algorithm>
#include <ranges>

#include "common/catching.h"
#include "services/client/checkpoint/catalog.h"
#include "services/client/checkpoint/save.h"
#include "services/client/checkpoint/writer_session.h"
#include "services/client/job/progress.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/object_store/storage.h"
#include "services/object_store/url.h"
#include "services/stack/connect.h"

namespace stoker::checkpoint {
namespace {

constexpr Duration kTimeToAsk = 250ms;
constexpr Duration kGraceForOtherRanks = 5s;
/// A slot up to this size is made in a few milliseconds.
constexpr Bytes kCheapSlot = mebibytes(32);

}  // namespace

Writer::Writer(WriterOptions options) : options_(std::move(options)), pid_(::getpid()) {}

Result<std::shared_ptr<Writer>> Writer::create(const Stack& stack, WriterOptions options) {
  if (options.directory) {
    STOKER_ASSIGN(options.directory, canonical_path(*options.directory));
  }
  if (options.attempt.empty() && options.world_size == 1) {
    options.attempt = new_attempt();
  }
  options.job = job::label_of_this_process();
  STOKER_TRY(validate(options));
  STOKER_ASSIGN(rpc::ChannelOptions channel, channel_options(stack, Daemon::kStager));
  STOKER_ASSIGN(const Home home, Home::find(stack.home));
  using Starter = WriterSession::StagerStarter;
  const Starter own = channel.start_daemon ? Starter::kClient : Starter::kUser;
  const Starter starter = home.uses_system(Daemon::kStager) ? Starter::kSystem : own;
  // A forked child must not destroy it: its threads and locks are the parent's.
  std::shared_ptr<Writer> writer(new Writer(options), [](Writer* self) {
    if (!self->in_forked_child()) {
      delete self;
    }
  });
  writer->session_ = std::make_shared<WriterSession>(std::move(options), std::move(channel),
                                                     starter, writer->tracker_);
  return writer;
}

bool Writer::in_forked_child() const { return ::getpid() != pid_; }

std::shared_ptr<WriterSession> Writer::session() const {
  if (in_forked_child()) {
    return nullptr;
  }
  const std::scoped_lock lock(mutex_);
  return session_;
}

void Writer::allow_overwrite() {
  if (const auto open = session()) {
    open->allow_overwrite();
  }
}

void Writer::prefer_memory_node(int32_t node) {
  if (const auto open = session()) {
    open->prefer_memory_node(node);
  }
}

void Writer::reserve(const Plan& plan, Bytes value_size) {
  const auto tail = plan.place({std::vector<uint64_t>(plan.value_count()), 0});
  const std::shared_ptr<WriterSession> open = session();
  if (!tail || !open) {
    return;
  }
  if (const Bytes least{tail->file_size}; least > open->memory_budget()) {
    warn_of_memory(fmt::format(
        "a slot needs {} and the stager's whole budget is {}; raise stager.memory_budget", least,
        open->memory_budget()));
  }
  reserve_in_background(Bytes{tail->file_size} + value_size + Slot::kStampSize);
}

void Writer::warn_of_memory(std::string_view reason) {
  if (!warned_of_memory_.exchange(true)) {
    tracker_.warn(fmt::format(
        "saves are written straight to storage while training waits, since {}", reason));
  }
}

void Writer::reserve_in_background(Bytes size) {
  std::shared_ptr<WriterSession> open = session();
  if (!open || reserving_.exchange(true)) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  const auto reserve = [this, open = std::move(open), size](const std::stop_token& stop) {
    const rpc::InterruptScope scope([&] { return stop.stop_requested(); });
    // An error can be ignored here, since the next save runs into it again and reports it.
    (void)open->reserve(size);
    reserving_ = false;
  };
  if (!catching([&] { reserver_ = std::jthread(reserve); })) {
    // No thread could be started, so each save will wait for its own slot to be made.
    reserving_ = false;
  }
}

// Every rank must give a save the same number, whether or not it was interrupted on the way.
uint64_t Writer::take_sequence(const std::string& label) {
  std::unique_lock lock(mutex_);
  const std::optional<Submission> interrupted = std::exchange(interrupted_, std::nullopt);
  if (interrupted && save_label(interrupted->step, interrupted->target) == label) {
    return interrupted->sequence;
  }
  const uint64_t sequence = ++sequence_;
  const std::shared_ptr<WriterSession> open = session_;
  lock.unlock();
  if (interrupted && open) {
    open->abort(*interrupted, "it was interrupted");
  }
  return sequence;
}

Result<std::shared_ptr<Save>> Writer::begin(const SaveRequest& request) {
  const Result<Target> target = check_target(request);
  const std::string label = save_label(request.step, target ? *target : request.target);
  if (!session()) {
    return fail(Code::kInvalidArgument, "cannot save {}: the checkpointer {}", label,
                in_forked_child() ? "belongs to the process that forked this one" : "is closed");
  }
  if (filling_.exchange(true)) {
    return fail(Code::kInvalidArgument, "cannot save {} while another is being copied", label);
  }
  std::shared_ptr<Save> save(new Save(shared_from_this(), take_sequence(label), request.step));
  save->name_.target = target ? *target : request.target;
  const Status filled = target ? fill(request, *save) : target.error();
  if (filled) {
    if (std::holds_alternative<StepTarget>(*target)) {
      job::note_saved(request.step);
    }
    return save;
  }
  if (filled.error().code == Code::kCancelled) {
    tracker_.give_up(*save->entry_, SaveState::kFailed, filled.error());
    const std::scoped_lock lock(mutex_);
    interrupted_ = save->name_;
    filling_ = false;
  } else {
    save->abort(filled.error().message);
  }
  return filled.error();
}

Result<Target> Writer::check_target(const SaveRequest& request) const {
  Target target = request.target;
  auto* const folder = std::get_if<FolderTarget>(&target);
  auto* const file = std::get_if<FileTarget>(&target);
  if (request.step < 0) {
    return fail(Code::kInvalidArgument, "a step cannot be negative, as {} is", request.step);
  }
  if (std::holds_alternative<StepTarget>(target) != options_.directory.has_value() ||
      (file != nullptr) != request.plan->is_lone_file()) {
    return fail(Code::kInvalidArgument,
                "only a writer with a directory saves steps, and a lone file's plan needs a file");
  }
  if (folder != nullptr || file != nullptr) {
    Path& path = folder != nullptr ? folder->path : file->path;
    STOKER_ASSIGN(path, canonical_path(path));
    if (s3::is_url(path)) {
      return fail(Code::kUnsupported, "only a Checkpointer saves to a URL such as {}", path);
    }
  }
  return target;
}

Status Writer::fill(const SaveRequest& request, Save& save) {
  Submission submission = save.name_;
  submission.durable = request.durable;
  submission.plan = request.plan;
  submission.quality = {request.metrics, options_.ranking};
  submission.sizes.structure = request.structure.size();
  for (const std::string_view value : request.values) {
    submission.sizes.values.push_back(value.size());
  }
  STOKER_ASSIGN(const Plan::Tail tail, request.plan->place(submission.sizes));
  const Bytes size = Bytes{tail.file_size} + Slot::kStampSize;
  const std::shared_ptr<WriterSession> open = session();
  if (!open) {
    return fail(Code::kCancelled, "the checkpointer was closed during a save");
  }
  const auto fits = [&](const auto& slot) { return slot->memory.size() >= size; };
  const bool wants_slot =
      !request.is_awaited || size <= kCheapSlot || std::ranges::any_of(slots(), fits);
  STOKER_ASSIGN(WriterSession::Grant grant, open->acquire(submission, size, wants_slot));
  save.plan_ = request.plan;
  save.granted_in_ = grant.session;
  switch (grant.kind) {
    case WriterSession::Grant::Kind::kSkipped:
      tracker_.give_up(*save.entry_, SaveState::kSkipped, {Code::kOverloaded, grant.reason});
      tracker_.warn(std::move(grant.reason));
      filling_ = false;
      return {};
    case WriterSession::Grant::Kind::kWriteThrough:
      if (!request.is_awaited) {
        warn_of_memory(grant.reason);
      }
      save.tail_.assign(request.values.begin(), request.values.end());
      save.tail_.emplace_back(request.structure);
      save.entry_->submission = std::move(submission);
      return {};
    case WriterSession::Grant::Kind::kSlot:
      break;
  }
  // Warn only a writer of steps, since folders and files do not stay in memory for long.
  if (options_.directory && !grant.slot->lock_refusal.empty() &&
      !warned_of_locking_.exchange(true)) {
    tracker_.warn(fmt::format(
        "the stager {}. Checkpoints work as usual, but staged steps can be swapped out; to lock "
        "them, raise the limit and restart the stager",
        grant.slot->lock_refusal));
  }
  std::byte* const image = grant.slot->memory.data();
  for (size_t i = 0; i < request.values.size(); ++i) {
    std::copy_n(bytes_of(request.values[i]).data(), request.values[i].size(),
                image + tail.value_offsets[i]);
  }
  std::copy_n(bytes_of(request.structure).data(), request.structure.size(),
              image + tail.structure_offset);
  submission.slot = std::move(grant.slot);
  save.entry_->submission = std::move(submission);
  if (grant.is_new && options_.directory) {
    save.reserve_after_seal_ = size;
  }
  return {};
}

void Writer::abandon(int64_t step, const std::string& reason) {
  if (const auto open = session()) {
    const Submission save{.sequence = take_sequence(save_label(step, StepTarget{})), .step = step};
    if (options_.world_size > 1 && open->open()) {
      open->abort(save, reason);
    }
  }
}

Result<std::string> Writer::prepare_restore(bool may_use_memory) {
  const std::shared_ptr<WriterSession> open = session();
  Status opened = open ? open->open() : Status();
  has_stager_ = open && opened;
  if (!opened) {
    // A stager that hangs may hold newer steps, which must not be passed over in silence.
    if (opened.error().code == Code::kCancelled || opened.error().code == Code::kTimeout) {
      return opened.error();
    }
    tracker_.warn(fmt::format("restoring works, but no save will: {}", opened.error().message));
  }
  if (has_stager_ && !tracker_.pending_sequences().empty()) {
    STOKER_TRY(open->wait(0, Deadline::never()));
  }
  rpc::Channel* const stager = has_stager_ ? open->channel().get() : nullptr;
  if (may_use_memory) {
    STOKER_ASSIGN(std::string predecessor, await_writes_unless_in_memory(
                                               stager, s3::process_storage(), *options_.directory));
    has_predecessor_ = !predecessor.empty();
    return predecessor;
  }
  STOKER_TRY(await_queued_writes(stager, *options_.directory));
  return std::string();
}

std::shared_ptr<rpc::Channel> Writer::stager_for_restore() {
  const std::shared_ptr<WriterSession> open = has_stager_ ? session() : nullptr;
  return open ? open->channel() : nullptr;
}

void Writer::note_restore(uint64_t seen_until, const std::optional<Step>& restored) {
  if (const auto open = session()) {
    open->note_restore(seen_until);
    const std::scoped_lock lock(mutex_);
    restored_unstored_ =
        restored && restored->is_left_behind ? std::optional(restored->save) : std::nullopt;
  }
}

Status Writer::store_staged(const SaveInfo& save) {
  const std::shared_ptr<WriterSession> open = session();
  if (!open || save.attempt != options_.attempt) {
    return {};
  }
  tracker_.make_durable(save.sequence);
  return open->wait(save.sequence, Deadline::never());
}

Status Writer::rewind(int64_t step) {
  const std::shared_ptr<WriterSession> open = session();
  return open ? open->rewind(step)
              : fail(Code::kInvalidArgument, "cannot rewind: the checkpointer is closed");
}

void Writer::finish_commits() {
  if (const auto open = session(); open && has_stager_) {
    (void)open->finish_commits();
  }
}

std::vector<std::string> Writer::take_warnings() {
  return in_forked_child() ? std::vector<std::string>() : tracker_.take_warnings();
}

Status Writer::close(Ending ending) {
  const job::InPhase saving(job::Phase::kSaving);
  const std::shared_ptr<WriterSession> open = session();
  if (!open) {
    return {};
  }
  std::jthread reserver;
  {
    const std::scoped_lock lock(mutex_);
    reserver = std::move(reserver_);
  }
  reserver = {};  // This stops and joins it, so that it cannot open a session after the close.
  reserving_ = false;
  const bool keep_snapshot = ending == Ending::kAbrupt;
  const bool waits_for_all_ranks =
      !keep_snapshot || options_.world_size == 1 || !options_.directory;
  const bool has_saved = newest_sealed_ != 0;
  Status waited =
      has_saved ? await_pending(*open, waits_for_all_ranks) : await_restored_step(*open);
  if (!waited && waited.error().code == Code::kCancelled) {
    return waited;
  }
  // If the wait succeeded, the saves that are still pending are memory-only steps that a newer one
  // has superseded. If it failed, those that were meant for storage may be lost.
  for (const Submission& save : tracker_.pending()) {
    if (waited || !save.durable) {
      tracker_.finish(save.sequence, SaveState::kSkipped,
                      fail(Code::kOverloaded, "step {} was kept in memory only", save.step));
    } else {
      tracker_.finish(save.sequence, SaveState::kFailed,
                      within(fmt::format("{} may not be saved", save_label(save.step, save.target)),
                             waited.error()));
    }
  }
  STOKER_TRY(open->close(keep_snapshot || !waited));
  tracker_.keep_slots({});
  {
    const std::scoped_lock lock(mutex_);
    session_ = nullptr;
  }
  STOKER_TRY(check());
  if (!has_saved) {
    STOKER_TRY(waited);
  }
  // A job that allows skips has been warned of each, so a skipped last step is no failure for it.
  return options_.skip_when_behind ? Status() : tracker_.check_newest();
}

// The job that saved that step has gone, so this one must not succeed while it is not stored.
Status Writer::await_restored_step(WriterSession& session) {
  std::unique_lock lock(mutex_);
  const std::optional<SaveInfo> save = restored_unstored_;
  lock.unlock();
  rpc::Channel* const stager = session.channel().get();
  if (save) {
    return await_left_step(stager, s3::process_storage(), *options_.directory, *save);
  }
  // The caller may be about to move or delete the directory.
  return has_predecessor_ ? await_queued_writes(stager, *options_.directory) : Status();
}

Status Writer::await_pending(WriterSession& session, bool waits_for_all_ranks) {
  tracker_.make_durable(newest_sealed_);
  std::vector<uint64_t> durable;
  for (const Submission& save : tracker_.pending()) {
    if (save.durable) {
      durable.push_back(save.sequence);
    }
  }
  Deadline deadline = Deadline::never();
  // This rank's own writes are waited for without limit, and only the other ranks' get a deadline.
  // The short wait first makes the stager queue the newest step.
  if (!waits_for_all_ranks && !durable.empty()) {
    if (const Status asked = session.wait(durable.back(), Deadline::after(kTimeToAsk));
        !asked && asked.error().code != Code::kTimeout) {
      return asked;
    }
    STOKER_TRY(await_queued_writes(session.channel().get(), *options_.directory));
    deadline = Deadline::after(kGraceForOtherRanks);
  }
  // Wait for the newest first, since a memory-only step is not written until it is waited for.
  for (const uint64_t sequence : durable | std::views::reverse) {
    const Status waited = session.wait(sequence, deadline);
    if (!waited && deadline.expired()) {
      STOKER_TRY(session.wait(0, Deadline::never()));
    } else {
      STOKER_TRY(waited);
    }
    // At the deadline the stager may answer, with no outcome, before the call times out.
    const std::vector<uint64_t> pending = tracker_.pending_sequences();
    if (std::ranges::binary_search(pending, sequence)) {
      return fail(Code::kTimeout, "rank {} ended before the others had written their parts",
                  options_.rank);
    }
  }
  return {};
}

}  // namespace stoker::checkpoint
