#pragma once

#include <map>

#include "checkpoint_stager/memory/slot_pool.h"
#include "services/schema/stager.capnp.h"

namespace stoker::checkpoint {

/// Holds the replicas of the hosts whose peer this is. When such a host falls silent, what it had
/// not got into storage is written there for it, so that the step can still commit. For the loop's
/// thread only.
class ReplicaHolder {
 public:
  /// `origin` is that of this stager's own `ReplicaSender`.
  ReplicaHolder(StagerContext& context, SlotPool& pool, uint64_t origin);

  void serve(const rpc::Call<schema::StagerReplicate>& call);
  void serve(const rpc::Call<schema::StagerAppend>& call);
  void serve(const rpc::Call<schema::StagerSync>& call);
  void end_session(rpc::SessionId session);

  /// Calls `done` once each host with replicas for the directory that are ahead of storage has
  /// been heard from, or else their writes have been queued.
  void await_hosts(const Path& directory, std::function<void()> done);

 private:
  struct RingId {
    Path directory;
    std::string directory_id;
    uint32_t rank = 0;

    auto operator<=>(const RingId&) const = default;
  };
  struct IncomingReplica {
    uint64_t ticket = 0;
    std::shared_ptr<StagedSave> save;
    uint32_t file_crc = 0;
    uint64_t received = 0;

    [[nodiscard]] bool is_whole() const { return received == save->image()->size().count; }
  };
  /// Where one ring's replicas come from.
  struct RemoteRing {
    SlotPool::Ring ring;
    rpc::SessionId session{};
    Instant last_contact;
    /// The session whose syncs decide whether it stays, and the last of them to list it.
    rpc::SessionId kept_for{};
    rpc::RequestId listed_in{};
    std::optional<IncomingReplica> incoming = {};
  };
  struct Waiter {
    Path directory;
    Instant since;
    std::function<void()> done;
  };

  Result<uint64_t> receive(const rpc::Call<schema::StagerReplicate>& call);
  void accept(const RingId& ring_id, const rpc::Call<schema::StagerAppend>& call);
  void note_contact(RemoteRing& remote, rpc::SessionId session);
  void check_hosts();
  void write_for_lost_host(const std::shared_ptr<StagedSave>& save);

  StagerContext& context_;
  SlotPool& pool_;
  const uint64_t origin_;
  std::map<RingId, RemoteRing> remote_rings_;
  std::vector<Waiter> waiters_;
};

}  // namespace stoker::checkpoint
