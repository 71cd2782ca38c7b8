#include "checkpoint_stager/save/staged_save.h"

#include <algorithm>
#include <array>

#include "checkpoint_stager/handover/descriptor_store.h"
#include "checkpoint_stager/retry_on_exhaustion.h"

namespace stoker::checkpoint {
namespace {

using enum StagedSave::State;
using enum StagedSave::Event;

struct Transition {
  StagedSave::State from;
  StagedSave::Event event;
  StagedSave::State to;
};

constexpr auto kTransitions = std::to_array<Transition>({
    {kHeld, kStartWrite, kWriting},
    {kHeld, kFindCommitted, kCommitted},
    {kHeld, kSkip, kSkipped},
    {kHeld, kFail, kFailed},
    {kWriting, kFinishWrite, kWritten},
    {kWriting, kPostpone, kHeld},
    {kWriting, kSkip, kSkipped},
    {kWriting, kFail, kFailed},
    {kWritten, kCommit, kCommitted},
    {kWritten, kSkip, kSkipped},
    {kWritten, kFail, kFailed},
    {kFailed, kRetry, kHeld},
});

}  // namespace

std::optional<StagedSave::State> StagedSave::next_state(State state, Event event) {
  const auto* found = std::ranges::find_if(
      kTransitions, [&](const Transition& row) { return row.from == state && row.event == event; });
  return found == kTransitions.end() ? std::nullopt : std::optional(found->to);
}

StagedSave::StagedSave(StagerContext& context, SaveInfo info, uint32_t rank,
                       Destination destination)
    : info(std::move(info)),
      rank(rank),
      destination(std::move(destination)),
      sealed_at(context.clock.now()),
      context_(context),
      ended_(context.loop) {}

bool StagedSave::apply(Event event) {
  const std::optional<State> next = next_state(state_, event);
  if (!next) {
    return false;
  }
  state_ = *next;
  if (has_ended()) {
    stream_ = nullptr;
    ended_.notify();
  }
  context_.slots_changed.notify();
  return true;
}

std::optional<PartSource> StagedSave::start_write() {
  apply(kStartWrite);
  is_queued_ = true;
  context_.metrics.pending_writes.Increment();
  if (stream_) {
    return std::exchange(stream_, nullptr);
  }
  return image_ ? std::optional<PartSource>(image_) : std::nullopt;
}

void StagedSave::end_write() {
  is_queued_ = false;
  context_.metrics.pending_writes.Decrement();
  context_.slots_changed.notify();
}

void StagedSave::finish_write() {
  end_write();
  apply(kFinishWrite);
}

void StagedSave::postpone() {
  end_write();
  apply(kPostpone);
}

void StagedSave::abandon_write() { end_write(); }

void StagedSave::commit() {
  if (apply(kCommit) && image_) {
    // The stamp tells a client that loses this stager that the save is committed, so that it does
    // not have the next stager write it again.
    image_->slot().set_stamp(~image_->slot().stamp());
  }
  is_complete = is_complete || state_ == kCommitted;
}

void StagedSave::find_committed() { is_complete = apply(kFindCommitted) || is_complete; }

void StagedSave::refuse(const Refusal& refusal) {
  if (apply(refusal.skipped ? kSkip : kFail)) {
    refusal_ = refusal;
    if (image_) {
      // Otherwise the next stager would write this save after all, perhaps over a newer one.
      context_.descriptor_store.forget(image_->slot().id);
    }
  }
}

void StagedSave::retry() { apply(kRetry); }

void StagedSave::frame_and_scan(EventLoop::Task done) const {
  context_.scanners.submit([&context = context_, image = image_, done = std::move(done),
                            is_step = destination.claim() != nullptr] {
    image->frame_and_scan(is_step);
    retry_on_exhaustion([&] {
      context.loop.post([&context, done] {
        if (done) {
          done();
        }
        context.slots_changed.notify();
      });
    });
  });
}

void StagedSave::release_slot() {
  was_sound_ = is_sound();
  image_ = nullptr;
  if (state_ == kHeld) {
    refuse({fail(Code::kOverloaded, "step {} was kept in memory only, and its slot has been reused",
                 info.step),
            true});
  }
}

bool StagedSave::is_milestone() const {
  const std::shared_ptr<Claim> claim = destination.claim();
  const uint64_t every = claim ? claim->writer().keep_every : 0;
  return (every != 0 && static_cast<uint64_t>(info.step) % every == 0) ||
         (may_be_among_best && may_be_among_best());
}

bool StagedSave::is_sound() const {
  return state_ <= kCommitted &&
         (image_ ? image_->is_scanned() && !image_->has_diverged() : was_sound_);
}

}  // namespace stoker::checkpoint
