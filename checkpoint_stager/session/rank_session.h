#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "checkpoint_stager/memory/slot_pool.h"
#include "checkpoint_stager/save/attempt_table.h"
#include "checkpoint_stager/session/nan_warnings.h"
#include "services/rpc/call.h"
#include "services/schema/stager.capnp.h"

namespace stoker::checkpoint {

/// Serves the requests of one rank that saves, and holds its claim and its ring of slots.
/// services/schema/stager.capnp describes the requests. A save passes through `StagerAcquire`,
/// which grants a slot, and `StagerSeal`, which hands the save on to the rank's `Attempt`. Use it
/// only on the loop's thread.
class RankSession : public std::enable_shared_from_this<RankSession> {
 public:
  /// The rank must have joined `attempt` already.
  RankSession(StagerContext& context, SlotPool& pool, AttemptTable& attempts,
              std::shared_ptr<Attempt> attempt, WriterOptions options);

  void serve(const rpc::Call<schema::StagerClaim>& call);
  void serve(const rpc::Call<schema::StagerRewind>& call);
  void serve(const rpc::Call<schema::StagerRecover>& call);
  void serve(const rpc::Call<schema::StagerReserve>& call);
  void serve(const rpc::Call<schema::StagerAcquire>& call);
  void serve(const rpc::Call<schema::StagerSeal>& call);
  void serve(const rpc::Call<schema::StagerAbort>& call);
  void serve(const rpc::Call<schema::StagerWait>& call);

  [[nodiscard]] const WriterOptions& options() const { return options_; }
  /// Names the save that it sealed last, such as "step 57". It is empty if there is none.
  [[nodiscard]] const std::string& last_save() const { return last_save_; }
  /// Null unless it has claimed a directory of steps.
  [[nodiscard]] const std::shared_ptr<Claim>& claim() const { return claim_; }
  /// Returns how much training time would be lost if the trainer died now, if this host were lost,
  /// and if every host were, in that order. It is absent unless the rank is saving steps.
  [[nodiscard]] std::optional<std::array<Duration, 3>> at_risk() const;

  enum class Ending : uint8_t { kFinished, kClosedForRestart, kDied };
  /// Ends the session. Unless the rank has finished, its slots are kept for a restart. A byte on
  /// `success_pipe` later says that no restart will come after all.
  void end(Ending ending, Fd success_pipe = {});

 private:
  using AcquireCall = rpc::Call<schema::StagerAcquire>;
  using AcquireReply = rpc::Outgoing<schema::StagerAcquire::Reply>;
  using WaitCall = rpc::Call<schema::StagerWait>;

  /// Makes `claim` the session's, in place of any earlier one, and returns the reply to the client.
  Result<rpc::Outgoing<schema::StagerClaim::Reply>> accept(const std::shared_ptr<Claim>& claim);
  /// Has the claim take the directory over once its predecessor's writes have ended, and warns the
  /// rank if they failed.
  void succeed_predecessor(const std::shared_ptr<Claim>& claim);
  void answer_reserve(const rpc::Call<schema::StagerReserve>& call);
  void update_account(capnp::List<schema::StagerOpen::Variable>::Reader variables);

  /// Answers `acquiring_` if it can, and otherwise tries again when the slots have changed.
  void answer_acquire();
  /// Fills in the reply to a request for a slot. Returns false if the request must wait.
  Result<bool> try_grant(const AcquireCall& call, AcquireReply& reply);
  /// Cancels the request for a slot, if one is waiting, and takes back any slot that is not sealed.
  void stop_filling();

  /// Makes a `StagedSave` from a seal, and hands it to the attempt.
  Status stage(const rpc::Call<schema::StagerSeal>& call);
  Result<RingEntry*> find_entry(schema::StagerSeal::Request::Reader seal,
                                std::vector<Fd> descriptors);
  /// Has the save framed and scanned in the background, and warns the rank of new NaNs.
  void frame_and_scan(const std::shared_ptr<StagedSave>& save);
  PartStream::IndexWatcher watch_for_nans();

  void answer_wait(uint64_t serial);
  void check_wait_later(uint64_t serial, Duration wait);
  template <class Reply>
  void write_outcomes_and_warnings(capnp::List<uint64_t>::Reader pending, Reply reply);

  StagerContext& context_;
  SlotPool& pool_;
  AttemptTable& attempts_;
  const std::shared_ptr<Attempt> attempt_;
  const WriterOptions options_;
  const SlotPool::Ring ring_;

  std::shared_ptr<StepStore> store_;  ///< The store of its latest claim, granted or not.
  std::shared_ptr<Claim> claim_;
  /// An outage put the claim off, so the client has yet to hear what the claim found.
  bool was_claim_deferred_ = false;

  const WallTime opened_at_ = context_.clock.wall();
  uint64_t staged_at_ = 0;  ///< The `saved_at` of its newest save.
  std::string last_save_;
  bool has_ended_ = false;
  uint64_t last_sequence_ = 0;
  std::shared_ptr<const Plan> plan_;  ///< The last plan that the client sent.
  /// Its saves, by sequence number. Each stays until the client knows how it ended.
  std::map<uint64_t, std::shared_ptr<StagedSave>> saves_;
  std::weak_ptr<PartStream> stream_;  ///< That of the save that is being written through.

  NanWarnings nans_;
  /// No slot is granted until this is 0, so that a small save's NaNs are reported by the next save.
  unsigned small_saves_unscanned_ = 0;
  std::vector<std::string> warnings_;

  std::optional<AcquireCall> acquiring_;  ///< The request for a slot that is not answered yet.
  Instant acquiring_since_;
  bool is_awaiting_slots_ = false;
  bool has_acquire_timer_ = false;
  struct Waiter {
    WaitCall call;
    std::optional<EventLoop::Timer> timer = {};
  };
  std::map<uint64_t, Waiter> waiting_;  ///< The unanswered waits, by serial number.
  uint64_t waits_begun_ = 0;
};

}  // namespace stoker::checkpoint
