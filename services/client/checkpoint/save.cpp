#include "services/client/checkpoint/save.h"

#include <deque>

#include "services/client/checkpoint/copy.h"
#include "services/client/checkpoint/writer_session.h"
#include "services/client/job/progress.h"
#include "services/contracts/checkpoint/crc32.h"

namespace stoker::checkpoint {
namespace {

constexpr int kMostStagersTried = 3;

/// Returns the CRC-32 of the plain file in a slot. It reads only what the copy did not checksum.
uint32_t crc_of_plain_file(const Submission& save) {
  const std::vector<Plan::Tensor>& tensors = save.plan->tensors();
  const auto is_known = [&](size_t i) {
    return i < save.checksums.size() && save.checksums[i] != kNoChecksum;
  };
  std::vector<CopyTask> unread;
  unread.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    unread.push_back({.from = save.slot->memory.data() + tensors[i].offset,
                      .size = is_known(i) ? 0 : tensors[i].size});
  }
  const std::vector<uint32_t> read = checksum_all(unread);
  uint32_t crc = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const uint32_t own = is_known(i) ? static_cast<uint32_t>(save.checksums[i]) : read[i];
    crc = crc32_join(crc, own, tensors[i].size);
  }
  return crc;
}

}  // namespace

Save::Save(std::shared_ptr<Writer> writer, uint64_t sequence, int64_t step)
    : writer_(std::move(writer)), name_{.sequence = sequence, .step = step} {}

Save::~Save() { abort("the save was dropped before it was sealed"); }

std::string Save::label() const { return save_label(name_.step, name_.target); }

Status Save::copy(std::span<const std::byte* const> sources, unsigned threads,
                  const std::map<size_t, StridedSource>& strided) const {
  const std::shared_ptr<const Plan> plan = plan_.lock();
  const std::shared_ptr<const Slot> into = slot();
  if (!plan || !into) {
    return fail(Code::kInvalidArgument, "step {} is {}, so nothing can be copied into it", step(),
                to_string(state()));
  }
  if (sources.size() != plan->tensors().size()) {
    return fail(Code::kInvalidArgument, "the plan has {} tensors, and {} addresses were given",
                plan->tensors().size(), sources.size());
  }
  std::vector<CopyTask> tasks;
  std::vector<size_t> copied;
  std::deque<Scatter> layouts;
  for (size_t i = 0; i < sources.size(); ++i) {
    const auto [offset, size] = plan->tensors()[i];
    if (sources[i] == nullptr || size == 0) {
      continue;
    }
    tasks.push_back({into->memory.data() + offset, sources[i], size});
    copied.push_back(i);
    if (const auto found = strided.find(i); found != strided.end()) {
      const auto& [sizes, strides, element_size] = found->second;
      if (strides.size() != sizes.size() || element_count(sizes) * element_size != size) {
        return fail(Code::kInvalidArgument,
                    "tensor {} of the plan is not one of {} with strides {}", i, to_string(sizes),
                    to_string(strides));
      }
      tasks.back().strided =
          &layouts.emplace_back(Scatter::of_source(sources[i], sizes, strides, element_size));
    }
  }
  writer_->tracker_.note_checksums(*entry_, copied, copy_all(tasks, threads));
  return {};
}

Status Save::seal() {
  const std::shared_ptr<WriterSession> session = writer_->session();
  if (!session) {
    return fail(Code::kInvalidArgument, "cannot seal step {}: the checkpointer is closed", step());
  }
  if (state() == SaveState::kFilling && !slot()) {
    return fail(Code::kInvalidArgument, "{} has no slot to seal", label());
  }
  SaveTracker& tracker = writer_->tracker_;
  STOKER_ASSIGN(const Submission submission, tracker.stage(entry_, session->next_saved_at()));
  if (submission.plan->container() == Container::kPlain) {
    file_crc_ = crc_of_plain_file(submission);
  }
  writer_->newest_sealed_ = name_.sequence;
  Status sealed = session->seal(submission, granted_in_);
  writer_->filling_ = false;
  if (sealed && state() == SaveState::kFailed) {
    return tracker.report(*entry_);
  }
  if (sealed && reserve_after_seal_ != Bytes{}) {
    writer_->reserve_in_background(reserve_after_seal_);
  }
  // After an interruption or a timeout, the stager may have the save or may yet get it, so it stays
  // pending. Any other error ends it.
  if (!sealed && sealed.error().code != Code::kCancelled && sealed.error().code != Code::kTimeout) {
    tracker.finish(name_.sequence, SaveState::kFailed, sealed);
    session->abort(name_, sealed.error().message);
    return tracker.report(*entry_);
  }
  return sealed;
}

Status Save::write_through(const TensorSource& tensors) {
  const std::shared_ptr<WriterSession> session = writer_->session();
  if (!session || state() != SaveState::kFilling || slot()) {
    return fail(Code::kInvalidArgument, "{} is not waiting to be written through", label());
  }
  const WriterOptions& writer = writer_->options_;
  Submission submission = entry_->submission;
  submission.saved_at = session->next_saved_at();
  const SaveInfo info{writer.attempt,    name_.sequence,      step(),
                      writer.world_size, submission.saved_at, submission.quality};
  const std::vector<std::string> tail = std::exchange(tail_, {});
  const bool is_plain = submission.plan->container() == Container::kPlain;
  const TensorSource source = [&](size_t tensor, uint64_t offset) {
    Result<ByteView> more = tensors(tensor, offset);
    if (more && is_plain) {
      file_crc_ = crc32(*more, file_crc_);
    }
    return more;
  };
  // If the stager dies in mid-stream, the tensors are still here to be sent to the next one.
  const Result<bool> is_written = [&]() -> Result<bool> {
    for (int stagers = 1;; ++stagers) {
      file_crc_ = 0;
      STOKER_ASSIGN(const WriterSession::Stream stream, session->open_stream(submission));
      STOKER_ASSIGN(const bool is_durable, send_part(stream.socket.get(), stream.buffer.bytes(),
                                                     submission, info, writer.rank, source, tail));
      if (is_durable || stagers == kMostStagersTried) {
        return is_durable;
      }
      STOKER_ASSIGN(const bool has_lost_stager, session->has_lost(stream.session));
      if (!has_lost_stager) {
        return false;
      }
    }
  }();
  if (!is_written) {
    abort(is_written.error().message);
    return is_written.error();
  }
  STOKER_TRY(writer_->tracker_.stage(entry_, submission.saved_at));
  writer_->newest_sealed_ = name_.sequence;
  writer_->filling_ = false;
  // A lone file has no commit to wait for. If the part is not known to be durable, ask why.
  if (*is_written && std::holds_alternative<FileTarget>(name_.target)) {
    writer_->tracker_.finish(name_.sequence, SaveState::kDurable, {});
  } else if (!*is_written) {
    STOKER_TRY(fetch_outcomes(name_.sequence, Deadline::never()));
  }
  return state() == SaveState::kFailed ? writer_->tracker_.report(*entry_) : Status();
}

void Save::abort(const std::string& reason) {
  if (!writer_->in_forked_child() &&
      writer_->tracker_.give_up(*entry_, SaveState::kFailed,
                                fail(Code::kCancelled, "{} was not saved: {}", label(), reason))) {
    if (const auto session = writer_->session()) {
      session->abort(name_, reason);
    }
    writer_->filling_ = false;
  }
}

Status Save::fetch_outcomes(uint64_t until, Deadline deadline) {
  if (writer_->in_forked_child()) {
    return fail(Code::kInvalidArgument, "{} belongs to the process that forked this one", label());
  }
  const std::shared_ptr<WriterSession> session = writer_->session();
  if (!session || state() != SaveState::kStaged) {
    return {};
  }
  writer_->tracker_.make_durable(until);
  return session->wait(until, deadline);
}

Result<bool> Save::done() {
  STOKER_TRY(fetch_outcomes(0, Deadline::never()));
  return state() != SaveState::kFilling && state() != SaveState::kStaged;
}

Status Save::wait(Deadline deadline) {
  const job::InPhase saving(job::Phase::kSaving);
  Status asked = fetch_outcomes(name_.sequence, deadline);
  if (!asked && asked.error().code == Code::kTimeout && deadline.expired()) {
    // A very short wait may time out before the stager answers, even if the save has ended.
    asked = fetch_outcomes(0, Deadline::never());
  }
  STOKER_TRY(asked);
  if (state() == SaveState::kFilling) {
    return fail(Code::kInvalidArgument, "{} has not been sealed", label());
  }
  if (state() == SaveState::kStaged) {
    return fail(Code::kTimeout, "{} is not durable yet", label());
  }
  return writer_->tracker_.report(*entry_);
}

}  // namespace stoker::checkpoint
