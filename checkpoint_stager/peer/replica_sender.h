#pragma once

#include <list>
#include <map>

#include "checkpoint_stager/memory/slot_pool.h"
#include "services/rpc/channel.h"

namespace stoker::checkpoint {

/// Copies this host's saves to its peer's memory, at a capped rate. Nothing ever waits for it: if a
/// slot is reused in mid-copy, that copy is abandoned. Use it only on the loop's thread.
///
/// It sends one save of a job at a time, for all of the job's ranks on this host. When saves come
/// faster than they can be sent, it picks those whose sequence number is a multiple of a power of
/// two, so that hosts which are equally slow choose the same saves without communicating.
class ReplicaSender {
 public:
  /// `origin` is a random number that identifies this stager to its peer.
  ReplicaSender(StagerContext& context, SlotPool& pool, uint64_t origin);

  /// Changes the peer, or turns replication off. Copies under way to the former peer fail, and the
  /// saves in memory are sent to the new one.
  void set_peer(const std::optional<rpc::ChannelOptions>& peer);

  /// Sets how many bytes may be sent in a second.
  void set_rate(Bytes rate) { rate_ = rate; }

  /// Whether there is a peer, and it has not failed its last sync.
  [[nodiscard]] bool is_up() const { return is_up_ && queries_; }
  /// Returns a connection to the peer on which calls do not queue behind copies. It requires
  /// `is_up`.
  rpc::Channel& queries() { return *queries_; }

 private:
  /// Which of one directory's saves are sent, and when.
  struct Schedule {
    SaveInfo round;       ///< The save that is being sent, or was sent last.
    uint64_t stride = 1;  ///< Only sequence numbers that are multiples of this are sent.
    bool is_sending = false;
    Instant began;
    Duration took{};     ///< How long the last save took to send.
    Instant not_before;  ///< Set after a failure.
  };
  /// The copy of one rank's part.
  struct Transfer {
    std::shared_ptr<StagedSave> save;
    SlotPool::Ring ring;
    uint64_t size = 0;
    /// The number by which the peer knows this copy. It is 0 until the peer has a slot for it.
    uint64_t ticket = 0;
    uint64_t sent = 0;
  };

  /// Calls `advance` whenever the slots have changed.
  void follow_slots();
  /// Starts the transfers that can be started now.
  void advance();
  void advance(Schedule& schedule,
               const std::vector<std::pair<SlotPool::Ring, std::shared_ptr<StagedSave>>>& held);
  /// Announces a transfer to the peer, and repeats that until the peer has a slot for it.
  void offer(const std::shared_ptr<Transfer>& transfer);
  /// Sends as many pieces as the rate and the limit on pieces in flight allow.
  void send_pieces();
  void send_piece(const std::shared_ptr<Transfer>& transfer);
  void finish(const std::shared_ptr<Transfer>& transfer, const Status& outcome);
  /// Tells the peer which rings exist and what they have committed, and learns what it holds.
  void sync();
  void note_peer(const Status& state);
  /// Sends a request that may take up to `time`, and calls `then` with the reply on the loop.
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
