#pragma once

#include <map>
#include <memory>

#include "checkpoint_stager/slot_pool.h"
#include "services/rpc/call.h"
#include "services/schema/stager.capnp.h"

namespace stoker::checkpoint {

/// Serves those who restore. They need no claim, and never hold a writer up. For the loop's thread
/// only.
class Lending {
 public:
  Lending(Workshop& workshop, SlotPool& pool) : workshop_(workshop), pool_(pool) {}

  void settle(const rpc::Call<schema::StagerSettle>& call);
  void list(const rpc::Call<schema::StagerList>& call);
  void borrow(const rpc::Call<schema::StagerBorrow>& call);
  void take_back(rpc::SessionId session);

 private:
  void answer_list(const rpc::Call<schema::StagerList>& call, const Path& path) const;

  Workshop& workshop_;
  SlotPool& pool_;
  std::multimap<rpc::SessionId, std::shared_ptr<Staged>> loans_;
};

}  // namespace stoker::checkpoint
