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
  void settle(const Path& directory, std::function<void()> done);

 private:
  struct Key {
    Path directory;
    std::string directory_id;
    uint32_t rank = 0;

    auto operator<=>(const Key&) const = default;
  };
  struct Arrival {
    uint64_t ticket = 0;
    std::shared_ptr<StagedSave> save;
    uint32_t file_crc = 0;
    uint64_t received = 0;

    [[nodiscard]] bool is_whole() const { return received == save->image()->size().count; }
  };
  /// Where one ring's replicas come from.
  struct Source {
    SlotPool::Ring ring;
    rpc::SessionId session{};
    Instant heard;
    /// The session whose syncs decide whether it stays, and the last of them to list it.
    rpc::SessionId kept_for{};
    rpc::RequestId listed_in{};
    std::optional<Arrival> arrival = {};
  };
  struct Settling {
    Path directory;
    Instant since;
    std::function<void()> done;
  };

  Result<uint64_t> receive(const rpc::Call<schema::StagerReplicate>& call);
  void accept(const Key& key, const rpc::Call<schema::StagerAppend>& call);
  void hear(Source& source, rpc::SessionId session);
  void tend();
  void rescue(const std::shared_ptr<StagedSave>& save);

  StagerContext& context_;
  SlotPool& pool_;
  const uint64_t origin_;
  std::map<Key, Source> sources_;
  std::vector<Settling> settling_;
};

}  // namespace stoker::checkpoint
