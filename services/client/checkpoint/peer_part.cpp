#include "services/client/checkpoint/peer_part.h"

#include <algorithm>

namespace stoker::checkpoint {
namespace {

constexpr Duration kReadTime = 15s;

}  // namespace

Result<rpc::Reply<schema::StagerRead>> PeerPart::ask(uint64_t offset, size_t size) const {
  rpc::Request<schema::StagerRead> request;
  request->setAttempt(save_.attempt);
  request->setSequence(save_.sequence);
  request->setRank(rank_);
  request->setOffset(offset);
  request->setSize(static_cast<uint32_t>(size));
  auto reply = stager_.call<schema::StagerRead>(request, Deadline::after(kReadTime));
  if (reply || reply.error().code == Code::kCancelled) {
    return reply;
  }
  // Report `NotFound`, as for a step that was pruned, so that the caller lists the directory again.
  return fail(Code::kNotFound, "cannot read rank {}'s part of step {} from the peer: {}", rank_,
              save_.step, reply.error().message);
}

Result<Part> PeerPart::index() const {
  STOKER_ASSIGN(const auto reply, ask(0, 0));
  STOKER_ASSIGN(Part part, decode_index(rpc::view(reply->getBytes())));
  if (!part.save.same_save(save_) || part.rank != rank_) {
    return fail(Code::kCorrupt, "the peer gave the index of another save");
  }
  return part;
}

Status PeerPart::read(uint64_t offset, std::span<std::byte> into) const {
  STOKER_ASSIGN(const auto reply, ask(offset, into.size()));
  if (reply->getBytes().size() != into.size()) {
    return fail(Code::kCorrupt, "the peer's copy of step {} is shorter than its index says",
                save_.step);
  }
  std::copy_n(bytes_of(rpc::view(reply->getBytes())).data(), into.size(), into.data());
  return {};
}

}  // namespace stoker::checkpoint
