#include "checkpoint_stager/session/restore_requests.h"

#include <algorithm>

#include "services/contracts/checkpoint/wire.h"

namespace stoker::checkpoint {
namespace {

constexpr Duration kPeerListTime = 5s;
/// A peer whose storage is stuck still answers pings, so the wait for its writes needs a limit.
constexpr Duration kPeerWritesTime = 2min;
constexpr Bytes kLargestRead = mebibytes(4);

bool is_within(const Path& path, const Path& ancestor) {
  return std::ranges::mismatch(ancestor, path).in1 == ancestor.end();
}

bool is_ahead_of_storage(const StagedSave& save, const SlotRing& ring) {
  const std::shared_ptr<Claim> claim = save.destination.claim();
  return claim && !claim->is_superseded() && save.info.saved_at > ring.committed_at;
}

void describe(const StagedSave& save, const SlotRing& ring,
              schema::StagerList::Part::Builder part) {
  part.setAttempt(save.info.attempt);
  part.setSequence(save.info.sequence);
  part.setStep(save.info.step);
  part.setWorldSize(save.info.world_size);
  part.setSavedAt(save.info.saved_at);
  if (const auto quality = encode_quality(save.info.quality)) {
    part.setQuality(rpc::data(*quality));
  }
  part.setRank(save.rank);
  part.setAheadOfStorage(is_ahead_of_storage(save, ring));
  part.setHasFailed(save.state() == StagedSave::State::kFailed);
  part.setHasDiverged(save.image()->has_diverged());
  if (const std::shared_ptr<Claim> claim = save.destination.claim()) {
    part.setDirectoryId(claim->terms().directory_id);
    part.setIsLeftBehind(save.is_due && !claim->has_rank());
  }
}

/// Makes the same request for the peer. A directory's identity means nothing on another host, so
/// only the path is passed on.
template <class Method>
rpc::Request<Method> about_path(const rpc::Call<Method>& call) {
  rpc::Request<Method> request;
  request->setPath(call.request().getPath());
  return request;
}

}  // namespace

bool RestoreRequests::asks_peer(const rpc::Peer& caller) const {
  return !caller.remote() && peer_.is_up();
}

void RestoreRequests::serve(const rpc::Call<schema::StagerSettle>& call) {
  const Path path = rpc::view(call.request().getPath());
  const std::string identity = call.peer().remote() ? "" : call.request().getDirectoryKey().cStr();
  const auto flush = [this, identity, account = read_account(call.request().getAccount())] {
    if (!identity.empty()) {
      attempts_.flush_departed({.identity = identity, .account = account});
    }
    // The caller is about to list storage, and must find there every save whose parts are written.
    attempts_.take_over_commits();
  };
  const auto is_chosen = [path, identity](const QueueName& queue) {
    return !queue.directory.empty() &&
           (queue.identity == identity || is_within(queue.directory, path) ||
            queue.directory == path.parent_path());
  };
  flush();
  if (const auto predecessor =
          call.request().getForRestart() ? attempts_.find_predecessor(identity) : std::nullopt) {
    rpc::Outgoing<schema::StagerSettle::Reply> reply;
    reply->setPredecessor(predecessor->attempt);
    call.reply(std::move(reply));
    return;
  }
  // The reply is sent when the last copy of this pointer goes. It goes through the loop, so that
  // the stager has taken in the outcomes of those writes by then.
  const std::shared_ptr<void> when_all_done(
      nullptr, [&loop = context_.loop, call](void*) { loop.post([call] { call.reply(); }); });
  // A write that was already under way can still fail, because of the old credentials or of an
  // outage that has since ended. It gets another try, or the restart would pass over a dead job's
  // last step.
  const auto flush_again = [this, flush, is_chosen, when_all_done] {
    flush();
    context_.queues.after(is_chosen, [when_all_done] {});
  };
  replicas_.await_hosts(path, [this, is_chosen, flush_again] {
    context_.queues.after(is_chosen,
                          [&loop = context_.loop, flush_again] { loop.post(flush_again); });
  });
  if (asks_peer(call.peer())) {
    auto request = about_path(call);
    peer_.queries().send<schema::StagerSettle>(request, Deadline::after(kPeerWritesTime),
                                               [when_all_done](const auto&) {});
  }
}

void RestoreRequests::serve(const List& call) {
  if (!asks_peer(call.peer())) {
    answer_list(call, std::nullopt, context_.clock.now());
    return;
  }
  auto request = about_path(call);
  peer_.queries().send<schema::StagerList>(
      request, Deadline::after(kPeerListTime),
      [this, &loop = context_.loop, call](const auto& reply) {
        loop.post([=, this] {
          answer_list(call, reply ? PeerList(*reply) : std::nullopt, context_.clock.now());
        });
      });
}

void RestoreRequests::answer_list(const List& call, const PeerList& at_peer, Instant asked_at) {
  const Path path = rpc::view(call.request().getPath());
  const std::string_view identity = rpc::view(call.request().getDirectoryKey());
  std::vector<std::pair<const StagedSave*, const SlotRing*>> here;
  for (const SlotPool::Ring& ring : pool_.rings()) {
    ring->note_commits();
    const bool goes_by_path = call.peer().remote() || ring->holder == SlotRing::Holder::kOtherHost;
    for (const RingEntry& entry : ring->entries) {
      if (!entry.save || entry.save->destination.as<FileDestination>() != nullptr) {
        continue;
      }
      const StepStore& store = entry.save->destination.store();
      if (goes_by_path ? store.path() != path : store.identity() != identity) {
        continue;
      }
      // Until a save has been scanned, it is not known whether it has diverged, so wait for that. A
      // rank that saves without pause always has such a save, so those that were sealed after the
      // request are left out instead.
      if (!entry.save->image()->is_scanned()) {
        if (entry.save->sealed_at <= asked_at) {
          context_.slots_changed.await([=, this] { answer_list(call, at_peer, asked_at); });
          return;
        }
        continue;
      }
      here.emplace_back(entry.save.get(), ring.get());
    }
  }
  std::vector<schema::StagerList::Part::Reader> there;
  if (at_peer) {
    for (const auto part : (*at_peer)->getParts()) {
      if (part.getDirectoryId() != "") {
        there.push_back(part);
      }
    }
  }
  rpc::Outgoing<schema::StagerList::Reply> reply;
  auto parts = reply->initParts(static_cast<unsigned>(here.size() + there.size()));
  unsigned next = 0;
  for (const auto& [save, ring] : here) {
    describe(*save, *ring, parts[next++]);
  }
  for (const auto part : there) {
    parts.setWithCaveats(next, part);
    parts[next++].setAtPeer(true);
  }
  call.reply(std::move(reply));
}

Result<std::shared_ptr<StagedSave>> RestoreRequests::find(const SaveInfo& save,
                                                          uint32_t rank) const {
  for (const SlotPool::Ring& ring : pool_.rings()) {
    for (const RingEntry& entry : ring->entries) {
      if (entry.save && entry.save->info.same_save(save) && entry.save->rank == rank) {
        return entry.save;
      }
    }
  }
  return fail(Code::kNotFound, "rank {}'s part is no longer in memory", rank);
}

void RestoreRequests::serve(const rpc::Call<schema::StagerBorrow>& call) {
  const auto request = call.request();
  const auto found = find({request.getAttempt(), request.getSequence()}, request.getRank());
  if (!found) {
    call.fail(found.error());
    return;
  }
  const std::shared_ptr<StagedSave>& save = *found;
  ++save->loan_count;
  loans_.emplace(call.peer().session, Loan{save, save->image()});
  context_.metrics.parts_lent.Increment();
  // The index needs the scan to have finished. This task is queued behind the scan in the same
  // pool, so waiting for it cannot deadlock.
  context_.scanners.submit([call, image = save->image(), part = save->part()] {
    call.finish([&]() -> Result<rpc::Outgoing<schema::StagerBorrow::Reply>> {
      STOKER_ASSIGN(Fd memory, duplicate(image->slot().memory.descriptor()));
      STOKER_ASSIGN(const std::string index, image->index(part.save, part.rank));
      rpc::Outgoing<schema::StagerBorrow::Reply> reply;
      reply->setIndex(rpc::data(index));
      reply.attach(std::move(memory));
      return reply;
    }());
  });
}

void RestoreRequests::serve(const rpc::Call<schema::StagerRead>& call) {
  if (const Status begun = read(call); !begun) {
    call.fail(begun.error());
  }
}

Status RestoreRequests::read(const rpc::Call<schema::StagerRead>& call) {
  const auto request = call.request();
  const auto reply_with = [call](std::string_view bytes) {
    rpc::Outgoing<schema::StagerRead::Reply> reply;
    reply->setBytes(rpc::data(bytes));
    call.reply(std::move(reply));
  };
  if (asks_peer(call.peer())) {
    rpc::Request<schema::StagerRead> onward;
    onward->setAttempt(request.getAttempt());
    onward->setSequence(request.getSequence());
    onward->setRank(request.getRank());
    onward->setOffset(request.getOffset());
    onward->setSize(request.getSize());
    peer_.queries().send<schema::StagerRead>(
        onward, call.deadline(), [call, reply_with](const auto& reply) {
          reply ? reply_with(rpc::view((*reply)->getBytes())) : call.fail(reply.error());
        });
    return {};
  }
  STOKER_ASSIGN(const auto save,
                find({request.getAttempt(), request.getSequence()}, request.getRank()));
  const ByteView bytes = save->image()->bytes();
  if (request.getSize() == 0) {
    context_.metrics.parts_lent.Increment();
    context_.scanners.submit([call, reply_with, image = save->image(), part = save->part()] {
      const Result<std::string> index = image->index(part.save, part.rank);
      index ? reply_with(*index) : call.fail(index.error());
    });
  } else if (save->image()->is_scanned() && request.getSize() <= kLargestRead.count &&
             request.getOffset() <= bytes.size() &&
             request.getSize() <= bytes.size() - request.getOffset()) {
    // It is copied on this thread, so that the slot cannot be handed out meanwhile.
    reply_with(text_of(bytes.subspan(request.getOffset(), request.getSize())));
  } else {
    return fail(Code::kInvalidArgument,
                "a read must follow the index, lie within the part, and be of {} at most",
                kLargestRead);
  }
  return {};
}

void RestoreRequests::serve(const rpc::Call<schema::StagerReturn>& call) {
  const SaveInfo returned{call.request().getAttempt(), call.request().getSequence()};
  end_loans(call.peer().session,
            [&](const StagedSave& save) { return save.info.same_save(returned); });
  call.reply();
}

void RestoreRequests::end_session(rpc::SessionId session) {
  end_loans(session, [](const StagedSave&) { return true; });
}

void RestoreRequests::end_loans(rpc::SessionId session,
                                const std::function<bool(const StagedSave&)>& chosen) {
  for (auto [loan, last] = loans_.equal_range(session); loan != last;) {
    if (!chosen(*loan->second.save)) {
      ++loan;
      continue;
    }
    --loan->second.save->loan_count;
    // This may be the last reference to a dropped slot, which is too slow to free on the loop.
    context_.allocators.submit([image = std::move(loan->second.image)] {});
    loan = loans_.erase(loan);
  }
}

}  // namespace stoker::checkpoint
