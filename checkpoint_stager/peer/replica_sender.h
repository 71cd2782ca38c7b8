#pragma once

#include <list>
#include <map>

#include "checkpoint_stager/memory/slot_pool.h"
#include "services/rpc/channel.h"

namespace stoker::checkpoint {

/// Copies this host's snapshots to its peer, at a capped rate. Nothing ever waits for it: a slot
/// that is reused in mid-copy ends that copy. For the loop's thread only.
///
/// A job's ranks here go one save at a time. When saves come faster than they can be sent, it
/// takes those whose number is a multiple of a power of two, so that hosts which are equally slow
/// choose the same ones without talking.
class ReplicaSender {
 public:
  ReplicaSender(StagerContext& context, SlotPool& pool, uint64_t origin);

  /// Copies under way to the former peer fail, and what is held goes to the new one.
  void set_peer(const std::optional<rpc::ChannelOptions>& peer);

  /// For each second.
  void set_rate(Bytes rate) { rate_ = rate; }

  /// False if there is no peer.
  [[nodiscard]] bool is_up() const { return is_up_ && queries_; }
  /// For calls that must not queue behind copies.
  rpc::Channel& queries() { return *queries_; }

 private:
  /// The copies of one directory's saves.
  struct Schedule {
    SaveInfo round;
    uint64_t stride = 1;
    bool is_sending = false;
    Instant began;
    Duration took{};
    Instant not_before;
  };
  struct Transfer {
    std::shared_ptr<StagedSave> save;
    SlotPool::Ring ring;
    uint64_t size = 0;
    uint64_t ticket = 0;
    uint64_t sent = 0;
  };

  void follow_slots();
  /// Starts what can now be started.
  void advance();
  void advance(Schedule& schedule,
               const std::vector<std::pair<SlotPool::Ring, std::shared_ptr<StagedSave>>>& held);
  void offer(const std::shared_ptr<Transfer>& transfer);
  void send_pieces();
  void send_piece(const std::shared_ptr<Transfer>& transfer);
  void finish(const std::shared_ptr<Transfer>& transfer, const Status& outcome);
  void sync();
  void note_peer(const Status& state);
  /// `then` runs on the loop.
  template <class Method, class Then>
  void send(rpc::Channel& channel, rpc::Request<Method>& request, Duration time, const Then& then);

  StagerContext& context_;
  SlotPool& pool_;
  const uint64_t origin_;
  Bytes rate_;
  std::map<std::string, Schedule> schedules_;
  std::list<std::shared_ptr<Transfer>> transfers_;
  unsigned pieces_in_flight_ = 0;
  Instant next_piece_;
  bool is_pausing_ = false;
  bool is_syncing_ = false;
  bool is_up_ = true;
  std::string last_failure_;
  std::unique_ptr<rpc::Channel> queries_;
  std::unique_ptr<rpc::Channel> copies_;
};

}  // namespace stoker::checkpoint
