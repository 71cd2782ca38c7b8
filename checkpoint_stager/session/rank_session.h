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

/// The session of one rank that saves: its requests, its claim and its ring of slots. For the
/// loop's thread only.
class RankSession : public std::enable_shared_from_this<RankSession> {
 public:
  /// The rank has joined `attempt`.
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

  /// Null unless it has claimed a directory of steps.
  [[nodiscard]] const std::shared_ptr<Claim>& claim() const { return claim_; }
  /// How much of its work would be lost now with the trainer, with this host, and with all hosts.
  /// Absent unless it is saving steps.
  [[nodiscard]] std::optional<std::array<Duration, 3>> at_risk() const;

  enum class Ending : uint8_t { kFinished, kClosedForRestart, kDied };
  /// A byte on `success_pipe` later says that no restart will come after all.
  void end(Ending ending, Fd success_pipe = {});

 private:
  using AcquireCall = rpc::Call<schema::StagerAcquire>;
  using AcquireReply = rpc::Outgoing<schema::StagerAcquire::Reply>;
  using WaitCall = rpc::Call<schema::StagerWait>;

  Result<rpc::Outgoing<schema::StagerClaim::Reply>> accept(const std::shared_ptr<Claim>& claim);
  void answer_reserve(const rpc::Call<schema::StagerReserve>& call);
  void update_account(capnp::List<schema::StagerOpen::Variable>::Reader variables);

  void answer_acquire();
  /// False if the request must wait.
  Result<bool> try_grant(const AcquireCall& call, AcquireReply& reply);
  void stop_filling();

  Status stage(const rpc::Call<schema::StagerSeal>& call);
  Result<RingEntry*> find_entry(schema::StagerSeal::Request::Reader seal,
                                std::vector<Fd> descriptors);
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

  std::shared_ptr<StepStore> store_;  ///< That of its latest claim, granted or not.
  std::shared_ptr<Claim> claim_;
  bool was_claim_deferred_ = false;  ///< The client has yet to hear what the claim found.

  const WallTime opened_at_ = context_.clock.wall();
  uint64_t staged_at_ = 0;
  bool has_ended_ = false;
  uint64_t last_sequence_ = 0;
  std::shared_ptr<const Plan> plan_;
  /// They stay until the client knows how they ended.
  std::map<uint64_t, std::shared_ptr<StagedSave>> saves_;
  std::weak_ptr<PartStream> stream_;

  NanWarnings nans_;
  unsigned small_saves_unscanned_ = 0;
  std::vector<std::string> warnings_;

  std::optional<AcquireCall> acquiring_;
  Instant acquiring_since_;
  bool is_awaiting_slots_ = false;
  bool has_acquire_timer_ = false;
  struct Waiter {
    WaitCall call;
    std::optional<EventLoop::Timer> timer = {};
  };
  std::map<uint64_t, Waiter> waiting_;
  uint64_t waits_begun_ = 0;
};

}  // namespace stoker::checkpoint
