#include "services/client/checkpoint/writer_session.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>

#include "common/resources.h"
#include "services/contracts/checkpoint/control_files.h"
#include "services/contracts/checkpoint/exit_status.h"
#include "services/contracts/checkpoint/stream_buffer.h"
#include "services/contracts/checkpoint/wire.h"
#include "services/object_store/url.h"
#include "services/stack/private_daemon.h"

namespace stoker::checkpoint {
namespace {

constexpr Duration kConnectTime = 30s;
constexpr Duration kTimeToAbort = 5s;
/// A call is repeated for this long, and this often at least, while stagers die or fail to start.
constexpr Duration kRestartTime = 10s;
constexpr int kLeastRetries = 3;
constexpr Duration kRetryPause = 50ms;

Error error_of(schema::StagerOutcome::Reader outcome) {
  const auto code = static_cast<Code>(outcome.getCode());
  return {code > kLastCode ? Code::kInternal : code, outcome.getMessage()};
}

template <class Reply>
void record_outcomes_and_warnings(Reply reply, SaveTracker& tracker) {
  for (const auto outcome : reply.getOutcomes()) {
    if (outcome.getCode() == 0) {
      tracker.finish(outcome.getSequence(), SaveState::kDurable, {});
    } else {
      tracker.finish(outcome.getSequence(),
                     outcome.getSkipped() ? SaveState::kSkipped : SaveState::kFailed,
                     error_of(outcome));
    }
  }
  for (const auto warning : reply.getWarnings()) {
    tracker.warn(warning);
  }
}

kj::ArrayPtr<const uint64_t> array(const std::vector<uint64_t>& numbers) {
  return {numbers.data(), numbers.size()};
}

template <class Request>
void offer_account(const Environment& account, Request request) {
  write_account(account, request.initAccount(static_cast<unsigned>(account.size())));
}

/// The directory that a save to `target` changes.
Path directory_of(const Target& target, const WriterOptions& writer) {
  if (const auto* file = std::get_if<FileTarget>(&target)) {
    return file->path.parent_path();
  }
  const auto* folder = std::get_if<FolderTarget>(&target);
  return folder != nullptr ? folder->path : writer.directory.value_or(Path());
}

template <class Request>
Status send_target(const Target& target, const DirectoryView& directory, Request& request) {
  schema::StagerTarget::Builder out = request->initTarget();
  if (const auto* file = std::get_if<FileTarget>(&target)) {
    out.setFile(rpc::data(file->path.filename().native()));
  } else if (std::holds_alternative<FolderTarget>(target)) {
    out.setFolder();
  }
  return send_view(directory, out.initDirectory(), request);
}

/// Returns a local directory's id, or an empty string. A prefix in an object store cannot be moved
/// or remounted, so its id is not worth a request.
std::string local_id(const DirectoryView& view) {
  const Result<std::string> id =
      view.descriptor ? read_directory_id(local_file_system(), view.path) : std::string();
  return id ? *id : "";
}

}  // namespace

WriterSession::WriterSession(WriterOptions options, rpc::ChannelOptions channel,
                             StagerStarter starter, SaveTracker& tracker)
    : options_(std::move(options)),
      starter_(starter),
      endpoint_(channel.endpoint),
      tracker_(tracker),
      channel_(std::make_shared<rpc::Channel>(std::move(channel))) {
  // Look the object store up now, so that the writer keeps to it if the environment changes later.
  if (options_.directory && s3::is_url(*options_.directory)) {
    (void)locate(StepTarget{});
  }
}

// `Unavailable` covers both ways of losing a stager. A call fails with it if the stager dies
// meanwhile, and a new stager gives it as the answer to a session that it does not know.
template <class Operation>
auto WriterSession::with_reconnects(const Operation& operation,
                                    const std::function<Status()>& check_wait)
    -> decltype(operation()) {
  std::optional<Deadline> give_up_at;
  for (int retries = 0;; ++retries) {
    STOKER_TRY(await_stager(check_wait));
    const Status connected = connect();
    decltype(operation()) result = connected ? operation() : connected.error();
    if (result || result.error().code != Code::kUnavailable || !ever_connected_) {
      return result;
    }
    if (!give_up_at) {
      give_up_at = Deadline::after(kRestartTime);
    } else if (give_up_at->expired() && retries >= kLeastRetries) {
      return result;
    }
    std::this_thread::sleep_for(kRetryPause);
    STOKER_TRY(rpc::check_interrupt());
  }
}

bool WriterSession::is_stager_away() const {
  const bool is_expected =
      starter_ == StagerStarter::kSystem || (starter_ == StagerStarter::kUser && ever_connected_);
  // systemd removes the folder when a stager is stopped for good, and keeps it over a restart.
  return is_expected && channel_->session() == 0 &&
         ::access(endpoint_.directory.c_str(), F_OK) == 0 && !is_listening(endpoint_);
}

Status WriterSession::await_stager(const std::function<Status()>& check_wait) {
  const Duration limit = std::max(options_.commit_timeout, kRestartTime);
  while (is_stager_away()) {
    STOKER_TRY(check_wait ? check_wait() : Status());
    if (stager_due_.load().is_never()) {
      stager_due_ = Deadline::after(limit);
    } else if (stager_due_.load().expired()) {
      return fail(Code::kUnavailable, "no stoker-stager has run in {} for {}; see `stoker status`",
                  endpoint_.directory, stoker::to_string(limit));
    }
    std::this_thread::sleep_for(kRetryPause);
    STOKER_TRY(rpc::check_interrupt());
  }
  stager_due_ = Deadline::never();
  return {};
}

Status WriterSession::open() {
  return with_reconnects([] { return Status(); });
}

Status WriterSession::connect() {
  const std::scoped_lock lock(mutex_);
  STOKER_ASSIGN(const uint64_t session, channel_->connect(Deadline::after(kConnectTime)));
  if (session == session_) {
    return {};
  }
  ever_connected_ = true;
  rpc::Request<schema::StagerOpen> request;
  write_options(options_, request.get());
  STOKER_ASSIGN(const auto reply, channel_->call<schema::StagerOpen>(request, Deadline::never()));
  STOKER_TRY(check_protocol(reply->getProtocol()));
  memory_budget_ = Bytes{reply->getMemoryBudget()};
  stagers_plan_.reset();
  is_claim_current_ = false;
  STOKER_TRY(resubmit_pending());
  session_ = session;
  return {};
}

void WriterSession::finish_committed() {
  for (const Submission& save : tracker_.pending()) {
    if (save.slot && save.slot->stamp() == ~save.stamp) {
      tracker_.finish(save.sequence, SaveState::kDurable, {});
    }
  }
}

// Each slot's stamp says what became of its save under the last stager, as `Slot` describes.
Status WriterSession::resubmit_pending() {
  const auto is_final = [](const Status& status) {
    return !status && status.error().code != Code::kUnavailable &&
           status.error().code != Code::kTimeout && status.error().code != Code::kCancelled;
  };
  finish_committed();
  std::vector<Submission> pending = tracker_.pending();
  const Status claimed = pending.empty() ? Status() : resume_claim();
  if (!is_final(claimed)) {
    STOKER_TRY(claimed);
  }
  for (Submission& save : pending) {
    if (save.slot && save.slot->stamp() != save.stamp) {
      save.slot = nullptr;
    }
    const Status submitted = claimed ? submit(save, true) : claimed;
    if (is_final(submitted)) {
      tracker_.finish(
          save.sequence, SaveState::kFailed,
          within(fmt::format("{} was lost with its stager", save_label(save.step, save.target)),
                 submitted.error()));
    } else {
      STOKER_TRY(submitted);
    }
  }
  return {};
}

// The directory is looked up for every save, since it may have been moved, deleted or replaced.
Result<DirectoryView> WriterSession::locate(const Target& target) {
  const Path path = directory_of(target, options_);
  if (!std::holds_alternative<StepTarget>(target)) {
    return std::holds_alternative<FolderTarget>(target) ? make_and_view_directory(path)
                                                        : view_directory(path);
  }
  const std::scoped_lock lock(mutex_);
  if (directory_ && !directory_->descriptor) {
    return *directory_;
  }
  STOKER_ASSIGN(DirectoryView view, make_and_view_directory(path));
  is_claim_current_ = is_claim_current_ && view.identity == directory_->identity;
  directory_ = view;
  return view;
}

Environment WriterSession::fresh_account() {
  const std::scoped_lock lock(mutex_);
  if (!directory_ || directory_->descriptor) {
    return {};
  }
  const Result<DirectoryView> now = view_directory(directory_->path);
  return now && now->identity == directory_->identity ? now->account : Environment();
}

void WriterSession::note_restore(uint64_t seen_until) {
  const Result<DirectoryView> view = view_directory(*options_.directory);
  const std::scoped_lock lock(mutex_);
  seen_ = {view ? view->identity : "", view ? local_id(*view) : "", seen_until};
  latest_saved_at_ = std::max(latest_saved_at_, seen_until);
  is_claim_current_ = false;
}

Status WriterSession::claim(std::optional<int64_t> first_step, const std::string& required_id) {
  const std::scoped_lock lock(mutex_);
  // A remount changes a directory's identity, and deleting its control folder changes its id. If
  // both have changed it is another directory, of which the job has seen nothing.
  if (seen_ && seen_->identity != directory_->identity &&
      (seen_->directory_id.empty() || seen_->directory_id != local_id(*directory_))) {
    seen_->until = 0;
  }
  rpc::Request<schema::StagerClaim> request;
  STOKER_TRY(send_view(*directory_, request->initDirectory(), request));
  request->setRequiredId(required_id);
  request->setResume(has_claimed_);
  if (seen_) {
    request->setSeenUntil(static_cast<int64_t>(seen_->until));
  } else if (!may_overwrite_) {
    request->setFirstStep(or_minus_one(first_step));
  }
  STOKER_ASSIGN(const auto reply, channel_->call<schema::StagerClaim>(request, Deadline::never()));
  has_claimed_ = is_claim_current_ = true;
  directory_id_ = reply->getDirectoryId();
  unchecked_first_step_ = first_step;
  if (const auto until = unless_negative<uint64_t>(reply->getSeenUntil())) {
    seen_ = {directory_->identity, directory_id_, *until};
    latest_saved_at_ = std::max(latest_saved_at_, *until);
    unchecked_first_step_.reset();
  }
  if (reply->hasWarning()) {
    tracker_.warn(reply->getWarning());
  }
  return {};
}

Status WriterSession::resume_claim() {
  return has_claimed_ && !is_claim_current_ ? claim(unchecked_first_step_, directory_id_)
                                            : Status();
}

uint64_t WriterSession::next_saved_at() {
  const std::scoped_lock lock(mutex_);
  const Duration now = SystemClock().wall().time_since_epoch();
  return latest_saved_at_ = std::max(latest_saved_at_ + 1, static_cast<uint64_t>(now.count()));
}

Result<std::pair<std::shared_ptr<const Slot>, bool>> WriterSession::map(uint64_t id,
                                                                        std::string lock_refusal,
                                                                        Fd descriptor) {
  if (std::shared_ptr<const Slot> known = tracker_.find_slot(id)) {
    return std::pair(std::move(known), false);
  }
  STOKER_ASSIGN(SharedMemory memory,
                SharedMemory::map(std::move(descriptor), SharedMemory::Access::kReadWrite));
  // Keep the slot out of forked children, such as data loaders. In a child the address may then
  // come to hold other memory, so the child must not unmap it.
  ::madvise(memory.data(), memory.size().count, MADV_DONTFORK);
  const auto unmap = [owner = ::getpid()](const Slot* slot) {
    if (::getpid() == owner) {
      delete slot;
    }
  };
  std::shared_ptr<const Slot> slot =
      tracker_.add_slot({new Slot{id, std::move(memory), std::move(lock_refusal)}, unmap});
  STOKER_TRY(slot->memory.populate());
  return std::pair(std::move(slot), true);
}

Status WriterSession::reserve(Bytes size) {
  STOKER_TRY(connect());
  rpc::Request<schema::StagerReserve> request;
  request->setSize(size.count);
  request->setBelowPeak(process_usage().below_peak.count);
  request->setMemoryNode(memory_node_);
  if (const auto view = view_directory(directory_of(StepTarget{}, options_))) {
    request->setDirectoryKey(view->identity);
  }
  STOKER_ASSIGN(const auto reply,
                channel_->call<schema::StagerReserve>(request, Deadline::never()));
  std::vector<Fd> descriptors = reply.take_descriptors();
  const auto slots = reply->getSlots();
  for (unsigned i = 0; i < slots.size() && i < descriptors.size(); ++i) {
    STOKER_TRY(rpc::check_interrupt());
    STOKER_TRY(map(slots[i].getId(), slots[i].getLockRefusal(), std::move(descriptors[i])));
  }
  return {};
}

Result<WriterSession::Grant> WriterSession::acquire(Submission& save, Bytes size, bool wants_slot) {
  using Reply = rpc::Reply<schema::StagerAcquire>;
  const bool is_step = std::holds_alternative<StepTarget>(save.target);
  Grant grant;
  const auto ask = [&]() -> Result<Reply> {
    grant.session = session_;
    rpc::Request<schema::StagerAcquire> request;
    request->setSequence(save.sequence);
    request->setStep(save.step);
    request->setSize(size.count);
    request->setWritesThrough(!wants_slot);
    request->setLabel(rpc::data(save_label(save.step, save.target)));
    request->setPending(array(tracker_.pending_sequences()));
    request->setBelowPeak(process_usage().below_peak.count);
    request->setMemoryNode(memory_node_);
    offer_account(fresh_account(), request.get());
    return channel_->call<schema::StagerAcquire>(request, Deadline::never());
  };
  const Result<Reply> answered = with_reconnects([&]() -> Result<Reply> {
    for (;;) {
      std::unique_lock lock(mutex_);
      STOKER_ASSIGN(save.directory, locate(save.target));
      if (is_step && !is_claim_current_) {
        STOKER_TRY(claim(unchecked_first_step_.value_or(save.step)));
      }
      save.directory_id = directory_id_;
      lock.unlock();
      STOKER_ASSIGN(Reply answer, ask());
      record_outcomes_and_warnings(answer.get(), tracker_);
      if (!answer->isClaimFirst()) {
        return answer;
      }
      lock.lock();
      is_claim_current_ = false;
    }
  });
  STOKER_ASSIGN(const Reply reply, answered);
  if (reply->hasOverdue()) {
    tracker_.note_overdue(error_of(reply->getOverdue()));
  }
  std::vector<uint64_t> held;
  for (const uint64_t id : reply->getHeldSlots()) {
    held.push_back(id);
  }
  tracker_.keep_slots(held);
  if (!reply->isSlot()) {
    grant.kind = reply->isSkipped() ? Grant::Kind::kSkipped : Grant::Kind::kWriteThrough;
    grant.reason = reply->isSkipped() ? reply->getSkipped() : reply->getWriteThrough();
    return grant;
  }
  std::vector<Fd> descriptors = reply.take_descriptors();
  if (descriptors.size() != 1) {
    return fail(Code::kInternal, "the stager granted a slot without its memory");
  }
  STOKER_ASSIGN(
      std::tie(grant.slot, grant.is_new),
      map(reply->getSlot().getId(), reply->getSlot().getLockRefusal(), std::move(descriptors[0])));
  if (grant.slot->memory.size() < size) {
    return fail(Code::kInternal, "the stager granted a slot that is too small");
  }
  return grant;
}

Status WriterSession::seal(const Submission& save, uint64_t granted_in) {
  return with_reconnects([&]() -> Status {
    const std::scoped_lock lock(mutex_);
    if (session_ == granted_in) {
      return submit(save, false);
    }
    // The stager has changed since the slot was granted. Connecting submitted this save if it was
    // pending by then, but submitting it again is harmless, since a stager ignores a duplicate.
    if (!std::ranges::binary_search(tracker_.pending_sequences(), save.sequence)) {
      return {};
    }
    STOKER_TRY(resume_claim());
    return submit(save, true);
  });
}

Result<WriterSession::Stream> WriterSession::open_stream(const Submission& save) {
  return with_reconnects([&]() -> Result<Stream> {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      return fail_errno("cannot make a socket for {}", save_label(save.step, save.target));
    }
    Stream stream{.socket = Fd(ends[0])};
    std::vector<Fd> for_stager;
    for_stager.emplace_back(ends[1]);
    STOKER_ASSIGN(stream.buffer, SharedMemory::create("stoker-stream", stream_buffer::kSize));
    STOKER_ASSIGN(for_stager.emplace_back(), duplicate(stream.buffer.descriptor()));
    const std::scoped_lock lock(mutex_);
    STOKER_TRY(resume_claim());
    STOKER_TRY(submit(save, false, std::move(for_stager)));
    stream.session = session_;
    return stream;
  });
}

Result<bool> WriterSession::has_lost(uint64_t session) {
  STOKER_TRY(wait(0, Deadline::never()));
  STOKER_TRY(open());
  return session_ != session;
}

Status WriterSession::submit(const Submission& save, bool resubmitted, std::vector<Fd> stream) {
  rpc::Request<schema::StagerSeal> request;
  STOKER_TRY(send_target(save.target, save.directory, request));
  request->setSequence(save.sequence);
  request->setStep(save.step);
  request->setSavedAt(save.saved_at);
  STOKER_ASSIGN(const std::string quality, encode_quality(save.quality));
  request->setQuality(rpc::data(quality));
  request->setDirectoryId(save.directory_id);
  request->setDurable(save.durable);
  request->setValueSizes(array(save.sizes.values));
  request->setStructureSize(save.sizes.structure);
  request->setChecksums(kj::arrayPtr(save.checksums.data(), save.checksums.size()));
  request->setResubmitted(resubmitted);
  request->setStamp(save.stamp);
  if (stagers_plan_.lock() != save.plan) {
    stagers_plan_.reset();
    write_plan(*save.plan, request->initPlan());
  }
  if (save.slot) {
    request->setSlot(save.slot->id);
  }
  if (save.slot && resubmitted) {
    STOKER_ASSIGN(Fd descriptor, duplicate(save.slot->memory.descriptor()));
    request.attach(std::move(descriptor));
  }
  request->setWritesThrough(!stream.empty());
  for (Fd& descriptor : stream) {
    request.attach(std::move(descriptor));
  }
  STOKER_TRY(channel_->call<schema::StagerSeal>(request, Deadline::never()));
  stagers_plan_ = save.plan;
  return {};
}

void WriterSession::abort(const Submission& save, const std::string& reason) {
  if (session_ == 0 || session_ != channel_->session()) {
    return;
  }
  rpc::Request<schema::StagerAbort> request;
  request->setSequence(save.sequence);
  request->setStep(save.step);
  request->setReason(reason);
  // Ranks on other nodes hear of it through the directory.
  if (options_.world_size > 1) {
    if (const auto view = view_directory(directory_of(save.target, options_))) {
      (void)send_target(save.target, *view, request);
    }
    // The process may be about to end, and a message that was still unsent would go with it.
    (void)channel_->call<schema::StagerAbort>(request, Deadline::after(kTimeToAbort));
    return;
  }
  channel_->send<schema::StagerAbort>(request, Deadline::after(kConnectTime), [](const auto&) {});
}

Status WriterSession::wait(uint64_t until, Deadline deadline) {
  bool needs_stager = true;
  const auto check_wait = [&]() -> Status {
    finish_committed();
    needs_stager = std::ranges::binary_search(tracker_.pending_sequences(), until);
    return needs_stager && !deadline.expired()
               ? Status()
               : fail(Code::kTimeout, "the stager is away, and has not come back in time");
  };
  const auto ask = [&]() -> Status {
    const std::vector<uint64_t> pending = tracker_.pending_sequences();
    rpc::Request<schema::StagerWait> request;
    request->setPending(array(pending));
    request->setUntil(std::ranges::binary_search(pending, until) ? until : 0);
    offer_account(fresh_account(), request.get());
    STOKER_ASSIGN(const auto reply, channel_->call<schema::StagerWait>(request, deadline));
    record_outcomes_and_warnings(reply.get(), tracker_);
    return {};
  };
  const Status waited = with_reconnects(ask, check_wait);
  return needs_stager ? waited : Status();
}

Status WriterSession::rewind(int64_t step) {
  return with_reconnects([&]() -> Status {
    const std::scoped_lock lock(mutex_);
    STOKER_TRY(locate(StepTarget{}));
    STOKER_TRY(claim(std::nullopt));
    rpc::Request<schema::StagerRewind> request;
    request->setStep(step);
    request->setNotBefore(next_saved_at());
    STOKER_ASSIGN(const auto reply,
                  channel_->call<schema::StagerRewind>(request, Deadline::never()));
    latest_saved_at_ = std::max(latest_saved_at_, reply->getAt());
    return {};
  });
}

Status WriterSession::finish_commits() {
  STOKER_ASSIGN(const DirectoryView view, view_directory(*options_.directory));
  rpc::Request<schema::StagerRecover> request;
  STOKER_TRY(send_view(view, request->initDirectory(), request));
  STOKER_TRY(channel_->call<schema::StagerRecover>(request, Deadline::never()));
  return {};
}

Status WriterSession::close(bool keep_snapshot) {
  if (channel_->session() == 0) {
    return {};
  }
  session_ = 0;
  rpc::Request<schema::StagerClose> request;
  request->setKeepSnapshot(keep_snapshot);
  if (Result<Fd> success = keep_snapshot ? success_pipe() : Fd(); success && *success) {
    request.attach(*std::move(success));
  }
  const auto closed = channel_->call<schema::StagerClose>(request, Deadline::after(kConnectTime));
  return closed || closed.error().code != Code::kCancelled ? Status() : closed.error();
}

}  // namespace stoker::checkpoint
