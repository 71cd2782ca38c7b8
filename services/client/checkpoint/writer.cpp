#include "services/client/checkpoint/writer.h"

#include <unistd.h>

#include <algorithm>
#include <ranges>

#include "services/client/checkpoint/file_names.h"
#include "services/client/checkpoint/save.h"
#include "services/client/checkpoint/writer_session.h"
#include "services/client/connect.h"
#include "services/client/home.h"
#include "services/object_store/account.h"
#include "services/object_store/url.h"

namespace stoker::checkpoint {
namespace {

constexpr Duration kTimeToAsk = 250ms;
constexpr Duration kGraceForOtherRanks = 5s;

}  // namespace

Writer::Writer(WriterOptions options) : options_(std::move(options)), pid_(::getpid()) {}

Result<std::shared_ptr<Writer>> Writer::create(const Stack& stack, WriterOptions options) {
  if (!options.directory.empty()) {
    STOKER_ASSIGN(options.directory, canonical_path(options.directory));
  }
  if (s3::is_url(options.directory)) {
    options.account = s3::account_variables();
  }
  if (options.attempt.empty() && options.world_size == 1) {
    options.attempt = new_attempt();
  }
  STOKER_TRY(validate(options));
  STOKER_ASSIGN(rpc::ChannelOptions channel, channel_options(stack, Daemon::kStager));
  // A forked child must not destroy it: its threads and locks are the parent's.
  std::shared_ptr<Writer> writer(new Writer(options), [](Writer* doomed) {
    if (!doomed->in_forked_child()) {
      delete doomed;
    }
  });
  // Only a stack with a key can be known to another host.
  STOKER_ASSIGN(const Home home, Home::find(stack.home));
  writer->may_have_peer_ = local_file_system().info(home.identity_file()).ok();
  writer->session_ =
      std::make_shared<WriterSession>(std::move(options), std::move(channel), writer->ledger_);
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

void Writer::note_restore() {
  if (const auto open = session()) {
    open->note_restore();
  }
}

void Writer::reserve(const Plan& plan, Bytes value_size) {
  if (const auto tail = plan.place({std::vector<uint64_t>(plan.value_count()), 0})) {
    reserve_in_background(Bytes{tail->file_size} + value_size + Slot::kStampSize);
  }
}

void Writer::reserve_in_background(Bytes size) {
  std::shared_ptr<WriterSession> open = session();
  if (!open || reserving_.exchange(true)) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  reserver_ = std::jthread([this, open = std::move(open), size](const std::stop_token& stop) {
    const rpc::InterruptScope scope([&] { return stop.stop_requested(); });
    (void)open->reserve(size);  // The next save meets whatever went wrong, and reports it.
    reserving_ = false;
  });
}

Result<std::shared_ptr<Save>> Writer::begin(const SaveRequest& request) {
  if (!session()) {
    return fail(Code::kInvalidArgument, "cannot save {}: the checkpointer {}",
                save_label(request.step, request.path),
                in_forked_child() ? "belongs to the process that forked this one" : "is closed");
  }
  if (filling_.exchange(true)) {
    return fail(Code::kInvalidArgument, "cannot save {} while another is being copied",
                save_label(request.step, request.path));
  }
  std::shared_ptr<Save> save(new Save(shared_from_this(), ++sequence_, request.step));
  if (const Status filled = fill(request, *save); !filled) {
    save->abort(filled.error().message);
    return filled.error();
  }
  return save;
}

Result<Path> Writer::prepare_path(const SaveRequest& request) const {
  const bool is_archive = request.plan->container() == Container::kArchive;
  if (request.step < 0) {
    return fail(Code::kInvalidArgument, "a step cannot be negative, as {} is", request.step);
  }
  if (!options_.directory.empty()) {
    if (!request.path.empty() || is_archive) {
      return fail(Code::kInvalidArgument, "a writer with a directory saves only its steps");
    }
    return Path();
  }
  STOKER_ASSIGN(Path path, canonical_path(request.path));
  if (s3::is_url(path)) {
    return fail(Code::kUnsupported, "only a Checkpointer saves to a URL such as {}", path);
  }
  // Made now, so that the stager need never make again what someone has since deleted.
  if (!is_archive) {
    STOKER_TRY(local_file_system().make_directories(path));
  }
  return path;
}

Status Writer::fill(const SaveRequest& request, Save& save) {
  STOKER_ASSIGN(save.name_.path, prepare_path(request));
  Submission submission = save.name_;
  submission.durable = request.durable;
  submission.plan = request.plan;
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
  STOKER_ASSIGN(WriterSession::Grant grant, open->acquire(submission, size));
  if (!grant.slot) {
    ledger_.give_up(*save.entry_, SaveState::kSkipped, {Code::kOverloaded, grant.why_skipped});
    ledger_.warn(std::move(grant.why_skipped));
    filling_ = false;
    return {};
  }
  if (!grant.slot->lock_refusal.empty() && !warned_of_locking_.exchange(true)) {
    ledger_.warn(fmt::format(
        "the stager {}. Checkpoints work as usual, but staged steps can be swapped out; to lock "
        "them, raise the limit and restart the stager",
        grant.slot->lock_refusal));
  }
  std::byte* const image = grant.slot->memory.data();
  for (size_t i = 0; i < request.values.size(); ++i) {
    std::ranges::copy(bytes_of(request.values[i]), image + tail.value_offsets[i]);
  }
  std::ranges::copy(bytes_of(request.structure), image + tail.structure_offset);
  submission.slot = std::move(grant.slot);
  submission.directory_id = std::move(grant.directory_id);
  save.entry_->submission = std::move(submission);
  save.plan_ = request.plan;
  save.granted_in_ = grant.session;
  if (grant.is_new && !options_.directory.empty()) {
    save.reserve_after_seal_ = size;
  }
  return {};
}

void Writer::abandon(int64_t step, const std::string& reason) {
  if (const auto open = session()) {
    const Submission save{.sequence = ++sequence_, .step = step};
    if (options_.world_size > 1 && open->open()) {
      open->abort(save, reason);
    }
  }
}

Status Writer::resubmit() {
  const std::shared_ptr<WriterSession> open = session();
  if (open && may_have_peer_) {
    (void)open->open();  // With no stager, storage still serves.
  }
  return open && !ledger_.pending_sequences().empty() ? open->wait(0, Deadline::never()) : Status();
}

std::vector<std::string> Writer::take_warnings() {
  return in_forked_child() ? std::vector<std::string>() : ledger_.take_warnings();
}

Status Writer::close(bool keep_snapshot) {
  const std::shared_ptr<WriterSession> open = session();
  if (!open) {
    return {};
  }
  std::jthread reserver;
  {
    const std::scoped_lock lock(mutex_);
    reserver = std::move(reserver_);
  }
  reserver.request_stop();
  const bool patient = !keep_snapshot || options_.world_size == 1 || options_.directory.empty();
  Status settled = await_pending(*open, patient);
  if (!settled && settled.error().code == Code::kCancelled) {
    return settled;
  }
  // What is left is in memory only and superseded, unless the wait failed.
  for (const Submission& save : ledger_.pending()) {
    if (settled || !save.durable) {
      ledger_.finish(save.sequence, SaveState::kSkipped,
                     fail(Code::kOverloaded, "step {} was kept in memory only", save.step));
    } else {
      ledger_.finish(save.sequence, SaveState::kFailed,
                     within(fmt::format("{} may not be saved", save_label(save.step, save.path)),
                            settled.error()));
    }
  }
  open->close(keep_snapshot || !settled);
  reserver = {};
  ledger_.keep_slots({});
  {
    const std::scoped_lock lock(mutex_);
    session_ = nullptr;
  }
  return check();
}

Status Writer::await_pending(WriterSession& session, bool patient) {
  ledger_.make_durable(newest_sealed_);
  std::vector<uint64_t> durable;
  for (const Submission& save : ledger_.pending()) {
    if (save.durable) {
      durable.push_back(save.sequence);
    }
  }
  Deadline deadline = Deadline::never();
  if (!patient && !durable.empty()) {
    if (const Status asked = session.wait(durable.back(), Deadline::after(kTimeToAsk));
        !asked && asked.error().code != Code::kTimeout) {
      return asked;
    }
    STOKER_TRY(session.settle());
    deadline = Deadline::after(kGraceForOtherRanks);
  }
  // Newest first, since only the wait sends a memory-only step on its way.
  for (const uint64_t sequence : durable | std::views::reverse) {
    const Status waited = session.wait(sequence, deadline);
    if (!waited && deadline.expired()) {
      STOKER_TRY(session.wait(0, Deadline::never()));
    } else {
      STOKER_TRY(waited);
    }
    // At the deadline the stager may answer, with no outcome, before the call times out.
    const std::vector<uint64_t> pending = ledger_.pending_sequences();
    if (std::ranges::binary_search(pending, sequence)) {
      return fail(Code::kTimeout, "rank {} ended before the others had written their parts",
                  options_.rank);
    }
  }
  return {};
}

}  // namespace stoker::checkpoint
