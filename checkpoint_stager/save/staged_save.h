#pragma once

#include <memory>
#include <optional>

#include "checkpoint_stager/stager_context.h"
#include "checkpoint_stager/storage/destination.h"
#include "services/rpc/call.h"

namespace stoker::checkpoint {

/// One rank's sealed save. Its state changes only by the transitions below, which are those of the
/// table in docs/checkpoints/internals.md. One that the table does not allow from the present state
/// does nothing. For the loop's thread only.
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
  /// Absent if the event cannot happen in that state.
  static std::optional<State> next_state(State state, Event event);

  /// It starts out held, with no bytes yet.
  StagedSave(StagerContext& context, SaveInfo info, uint32_t rank, Destination destination);

  /// Returns what to write, which is nothing if an earlier stager has written or lost it. Its slot
  /// is then busy until `finish_write`, `postpone` or `abandon_write`, even if the save ends first.
  std::optional<PartSource> start_write();
  void finish_write();
  /// Storage could not take it, and it waits in memory for another try.
  void postpone();
  /// The write has failed for good, and `refuse` follows.
  void abandon_write();
  void commit();
  /// Another stager, or the save's own host, has got it or a later one into storage.
  void find_committed();
  /// Skips or fails it, as the refusal says.
  void refuse(const Refusal& refusal);
  /// Its job died before it could hear of the failure, so this is the only copy.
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

  /// Null if it has no slot, or no longer has one.
  [[nodiscard]] const std::shared_ptr<Image>& image() const { return image_; }
  void take_image(std::shared_ptr<Image> image) { image_ = std::move(image); }
  void take_stream(std::shared_ptr<PartStream> stream) { stream_ = std::move(stream); }
  [[nodiscard]] bool has_stream() const { return stream_ != nullptr; }
  /// Has the image examined in the background, and then calls `done` on the loop.
  void frame_and_scan(EventLoop::Task done = {}) const;
  /// Gives up its slot. If it was only held, it is skipped.
  void release_slot();
  [[nodiscard]] bool is_queued() const { return is_queued_; }
  /// Whether another thread is using its slot.
  [[nodiscard]] bool is_busy() const { return image_ && (is_queued_ || !image_->is_scanned()); }

  [[nodiscard]] PartName part(Author author = Author::kOwnStager) const {
    return {info, rank, author};
  }
  /// Whether `keep_every` keeps it, so that no later save makes it needless.
  [[nodiscard]] bool is_milestone() const;

  const SaveInfo info;
  const uint32_t rank;
  const Destination destination;
  const Instant sealed_at;
  rpc::RequestId sealed_by{};

  // These are facts about it that others keep. None of them affects a transition.

  bool is_due = false;        ///< It is meant for storage, and not only for memory.
  bool is_complete = false;   ///< Every rank is known to have sealed it.
  bool was_reported = false;  ///< Its job has been told how it ended.
  unsigned loan_count = 0;    ///< How many restores are reading its slot.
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
  ChangeSignal ended_;
};

}  // namespace stoker::checkpoint
