#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "checkpoint_stager/stager_context.h"
#include "checkpoint_stager/storage/destination.h"
#include "services/rpc/call.h"

namespace stoker::checkpoint {

/// One rank's share of a save, from its sealing until it is committed, skipped or failed. Its state
/// changes only by the methods below, which follow the table in docs/checkpoints/internals.md. An
/// event that the table does not allow in the present state leaves the state as it is. Use it only
/// on the loop's thread.
class StagedSave {
 public:
  enum class State : uint8_t {
    kHeld,       ///< It is in memory only.
    kWriting,    ///< Its part is queued for storage, or on its way there.
    kWritten,    ///< Its part is durable, and waits for the other ranks'.
    kCommitted,  ///< The whole save is durable.
    kSkipped,    ///< It was left out by policy.
    kFailed,
  };
  enum class Event : uint8_t {
    kStartWrite,
    kFinishWrite,
    kPostpone,
    kCommit,
    kFindCommitted,
    kSkip,
    kFail,
    kRetry,
  };
  /// Returns the state that follows, or nothing if the event cannot happen in that state.
  static std::optional<State> next_state(State state, Event event);

  /// A save starts out held. Its bytes come later, by `take_image` or `take_stream`.
  StagedSave(StagerContext& context, SaveInfo info, uint32_t rank, Destination destination);

  /// Begins the write, and returns the source of its bytes. There is none if an earlier stager has
  /// written or lost them. The slot is then busy until `finish_write`, `postpone` or
  /// `abandon_write` is called, even if the save ends first.
  std::optional<PartSource> start_write();
  /// Ends a write that has made the part durable.
  void finish_write();
  /// Ends a write that storage could not take. The save waits in memory for another try.
  void postpone();
  /// Ends a write that has failed for good. The caller must then call `refuse`.
  void abandon_write();
  /// Notes that the manifest is stored, and inverts the slot's stamp to show that to the client.
  void commit();
  /// Notes that another stager has committed this save or a later one, so it needs no write.
  void find_committed();
  /// Skips or fails it, as the refusal says.
  void refuse(const Refusal& refusal);
  /// Takes a failed save back to held. This is for a job that died before it heard of the failure,
  /// which leaves this as the only copy of its work.
  void retry();

  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] bool has_ended() const { return state_ >= State::kCommitted; }
  [[nodiscard]] bool is_stored() const {
    return state_ == State::kWritten || state_ == State::kCommitted;
  }
  /// Why it was skipped or failed.
  [[nodiscard]] const Refusal& refusal() const { return refusal_; }
  /// Calls `task` once, when it has ended.
  void await_end(EventLoop::Task task) { ended_.await(std::move(task)); }

  /// The contents of its slot. It is null if the save never had a slot, or has given it up.
  [[nodiscard]] const std::shared_ptr<Image>& image() const { return image_; }
  void take_image(std::shared_ptr<Image> image) { image_ = std::move(image); }
  void take_stream(std::shared_ptr<PartStream> stream) { stream_ = std::move(stream); }
  [[nodiscard]] bool has_stream() const { return stream_ != nullptr; }
  /// Has the image framed and scanned in the background, and then calls `done` on the loop.
  void frame_and_scan(EventLoop::Task done = {}) const;
  /// Gives up its slot. If it was only held, it is skipped.
  void release_slot();
  /// Whether its write is queued or under way.
  [[nodiscard]] bool is_queued() const { return is_queued_; }
  /// Whether another thread is using its slot.
  [[nodiscard]] bool is_busy() const { return image_ && (is_queued_ || !image_->is_scanned()); }

  /// Names its part for a `StepStore`.
  [[nodiscard]] PartName part(Author author = Author::kOwnStager) const {
    return {info, rank, author};
  }
  /// Whether `keep_every` keeps it, or `keep_best` may, so that no later save makes it needless.
  [[nodiscard]] bool is_milestone() const;
  /// Whether it has not been refused, and is known not to have diverged.
  [[nodiscard]] bool is_sound() const;

  const SaveInfo info;
  const uint32_t rank;
  const Destination destination;
  const Instant sealed_at;
  rpc::RequestId sealed_by{};  ///< The request under which its work is traced.

  // The session, the attempt and the replica sender set these. None of them affects a transition.

  bool is_due = false;        ///< It is meant for storage, and not only for memory.
  bool is_complete = false;   ///< Every rank is known to have sealed it.
  bool was_reported = false;  ///< Its job has been told how it ended.
  unsigned loan_count = 0;    ///< How many restores have borrowed its slot.
  std::function<bool()> may_be_among_best;
  /// How far its copy to the peer has got.
  enum class Replica : uint8_t { kNone, kSending, kSent };
  Replica replica = Replica::kNone;

 private:
  bool apply(Event event);
  void end_write();

  StagerContext& context_;
  State state_ = State::kHeld;
  Refusal refusal_;
  std::shared_ptr<Image> image_;
  std::shared_ptr<PartStream> stream_;
  bool is_queued_ = false;
  bool was_sound_ = false;  ///< When it gave up its slot.
  ChangeSignal ended_;
};

}  // namespace stoker::checkpoint
