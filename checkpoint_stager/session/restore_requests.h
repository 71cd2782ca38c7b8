#pragma once

#include <map>

#include "checkpoint_stager/peer/replica_holder.h"
#include "checkpoint_stager/peer/replica_sender.h"
#include "checkpoint_stager/save/attempt_table.h"

namespace stoker::checkpoint {

/// Serves the requests of a restore, from a client on this host or from another host's stager. They
/// need no claim, and never hold up a rank that saves. For a client on this host it also asks the
/// peer, and goes on without the peer if that does not answer. services/schema/stager.capnp
/// describes the requests. Use it only on the loop's thread.
class RestoreRequests {
 public:
  RestoreRequests(StagerContext& context, SlotPool& pool, AttemptTable& attempts,
                  ReplicaHolder& replicas, ReplicaSender& peer)
      : context_(context), pool_(pool), attempts_(attempts), replicas_(replicas), peer_(peer) {}

  void serve(const rpc::Call<schema::StagerSettle>& call);
  void serve(const rpc::Call<schema::StagerList>& call);
  void serve(const rpc::Call<schema::StagerBorrow>& call);
  void serve(const rpc::Call<schema::StagerReturn>& call);
  void serve(const rpc::Call<schema::StagerRead>& call);
  /// Ends all of that session's loans.
  void end_session(rpc::SessionId session);

 private:
  using List = rpc::Call<schema::StagerList>;
  using PeerList = std::optional<rpc::Reply<schema::StagerList>>;

  /// A slot that a client has borrowed. The image keeps the slot's pages, even if the save gives
  /// the slot up meanwhile.
  struct Loan {
    std::shared_ptr<StagedSave> save;
    std::shared_ptr<Image> image;
  };

  [[nodiscard]] bool asks_peer(const rpc::Peer& caller) const;
  void answer_list(const List& call, const PeerList& at_peer, Instant asked_at);
  Result<std::shared_ptr<StagedSave>> find(const SaveInfo& save, uint32_t rank) const;
  Status read(const rpc::Call<schema::StagerRead>& call);
  void end_loans(rpc::SessionId session, const std::function<bool(const StagedSave&)>& chosen);

  StagerContext& context_;
  SlotPool& pool_;
  AttemptTable& attempts_;
  ReplicaHolder& replicas_;
  ReplicaSender& peer_;
  std::multimap<rpc::SessionId, Loan> loans_;
};

}  // namespace stoker::checkpoint
