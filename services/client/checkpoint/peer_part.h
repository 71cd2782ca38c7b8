#pragma once

#include <memory>

#include "services/contracts/checkpoint/manifest.h"
#include "services/rpc/channel.h"
#include "services/schema/stager.capnp.h"

namespace stoker::checkpoint {

/// One rank's part in the memory of the peer of this node's stager. Thread-safe. Nothing is held
/// for it there, so any read may find it gone.
class PeerPart {
 public:
  /// `stager` must outlive it.
  PeerPart(rpc::Channel& stager, SaveInfo save, uint32_t rank)
      : stager_(stager), save_(std::move(save)), rank_(rank) {}

  Result<Part> index() const;
  Status read(uint64_t offset, std::span<std::byte> into) const;

 private:
  Result<rpc::Reply<schema::StagerRead>> ask(uint64_t offset, size_t size) const;

  rpc::Channel& stager_;
  SaveInfo save_;
  uint32_t rank_;
};

}  // namespace stoker::checkpoint
