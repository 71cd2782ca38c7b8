#pragma once

#include <memory>

#include "services/contracts/checkpoint/manifest.h"
#include "services/rpc/channel.h"
#include "services/schema/stager.capnp.h"

namespace stoker::checkpoint {

/// Reads one rank's part from the memory of the peer, through this node's stager. The peer does not
/// keep the part for the reader's sake, so any call may fail with `NotFound`. Thread-safe.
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
