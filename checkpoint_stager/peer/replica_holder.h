#pragma once

#include <map>

#include "checkpoint_stager/memory/slot_pool.h"
#include "services/schema/stager.capnp.h"

namespace stoker::checkpoint {

/// Receives and holds replicas of other hosts' saves, for the hosts whose peer this stager is. If
/// such a host falls silent, the holder writes the parts that the host had not stored, so that
/// their step can still commit. Use it only on the loop's thread.
class ReplicaHolder {
 public:
  /// `origin` is the number that this stager's own `ReplicaSender` sends, by which the holder
  /// notices a stager that is configured as its own peer.
  ReplicaHolder(StagerContext& context, SlotPool& pool, uint64_t origin);

  void serve(const rpc::Call<schema::StagerReplicate>& call);
  void serve(const rpc::Call<schema::StagerAppend>& call);
  void serve(const rpc::Call<schema::StagerSync>& call);
  /// Treats the host of that session as lost, without waiting for its silence to last.
  void end_session(rpc::SessionId session);

  [[nodiscard]] bool has_replicas() const { return !remote_rings_.empty(); }

  /// Calls `done` once no unwritten replica for the directory is in doubt. That is when each one's
  /// host has been heard from since this call, or else the replica's write has been queued.
  void await_hosts(const Path& directory, std::function<void()> done);

 private:
  /// Names a ring on another host.
  struct RingId {
    Path directory;
    std::string directory_id;
    uint32_t rank = 0;

    auto operator<=>(const RingId&) const = default;
  };
  /// A replica whose bytes are still arriving, or are being checked.
  struct IncomingReplica {
    uint64_t ticket = 0;  ///< The number by which each `StagerAppend` names this replica.
    std::shared_ptr<StagedSave> save;
    uint32_t file_crc = 0;
    uint64_t received = 0;

    [[nodiscard]] bool is_whole() const { return received == save->image()->size().count; }
  };
  /// The replicas of one ring on another host, and the state of the connection to that host.
  struct RemoteRing {
    SlotPool::Ring ring;
    rpc::SessionId session{};
    Instant last_contact;
    /// The last session to list this ring in a sync, and that request. The replicas are dropped
    /// when a later sync of the same session leaves the ring out.
    rpc::SessionId kept_for{};
    rpc::RequestId listed_in{};
    std::optional<IncomingReplica> incoming = {};
  };
  /// A call of `await_hosts` that has not been answered yet.
  struct Waiter {
    Path directory;
    Instant since;
    std::function<void()> done;
  };

  /// Returns the ticket for a new replica, or 0 if the sender should ask again.
  Result<uint64_t> receive(const rpc::Call<schema::StagerReplicate>& call);
  /// Keeps a replica that has arrived whole, if it passes its checksum.
  void accept(const RingId& ring_id, const rpc::Call<schema::StagerAppend>& call);
  void note_contact(RemoteRing& remote, rpc::SessionId session);
  /// Writes the replicas of lost hosts, forgets empty rings, and answers the waiters that it can.
  void check_hosts();
  void write_for_lost_host(const std::shared_ptr<StagedSave>& save);

  StagerContext& context_;
  SlotPool& pool_;
  const uint64_t origin_;
  std::map<RingId, RemoteRing> remote_rings_;
  std::vector<Waiter> waiters_;
};

}  // namespace stoker::checkpoint
