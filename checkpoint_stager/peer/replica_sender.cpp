#include "checkpoint_stager/peer/replica_sender.h"

#include <algorithm>
#include <bit>

#include "checkpoint_stager/save/save_messages.h"
#include "services/host/log.h"
#include "services/host/trace.h"

namespace stoker::checkpoint {
namespace {

using Replica = StagedSave::Replica;

constexpr Duration kSyncPeriod = 1s;
constexpr Duration kSilenceAllowed = 5s;
constexpr Duration kPieceTime = 1min;
constexpr Duration kAskAgain = 50ms;
constexpr Duration kAfterFailure = 1s;
/// After an idle spell, the sender may catch up on this much time at full speed.
constexpr Duration kBurst = 20ms;
constexpr unsigned kPiecesInFlight = 4;
constexpr Bytes kLargestPiece = mebibytes(1);

/// Returns the id of the save's directory, or an empty string if the save cannot be replicated.
/// Only this host's own steps are, and only once the id is known, since the peer has nothing but
/// the path and that id by which to recognize the directory.
std::string directory_id_of(const SlotRing& ring, const StagedSave& save) {
  const std::shared_ptr<Claim> claim = save.destination.claim();
  return claim && ring.holder != SlotRing::Holder::kOtherHost ? claim->terms().directory_id : "";
}

}  // namespace

ReplicaSender::ReplicaSender(StagerContext& context, SlotPool& pool, uint64_t origin)
    : context_(context), pool_(pool), origin_(origin) {
  context.loop.every(kSyncPeriod, [this] {
    sync();
    advance();
  });
  follow_slots();
}

void ReplicaSender::follow_slots() {
  context_.slots_changed.await([this] {
    follow_slots();
    advance();
  });
}

void ReplicaSender::set_peer(const std::optional<rpc::ChannelOptions>& peer) {
  for (const auto& transfer : std::list(transfers_)) {
    finish(transfer, Error{Code::kCancelled, "the peer has changed"});
  }
  for (const SlotPool::Ring& ring : pool_.rings()) {
    ring->replicated_at = 0;
    for (const RingEntry& entry : ring->entries) {
      if (entry.save) {
        entry.save->replica = Replica::kNone;
      }
    }
  }
  queries_ =
      peer ? std::make_unique<rpc::Channel>(with_silence_limit(*peer, kSilenceAllowed)) : nullptr;
  copies_ = peer ? std::make_unique<rpc::Channel>(*peer) : nullptr;
  note_peer({});
  sync();
}

template <class Method, class Then>
void ReplicaSender::send(rpc::Channel& channel, rpc::Request<Method>& request, Duration time,
                         const Then& then) {
  channel.send<Method>(request, Deadline::after(time),
                       [&loop = context_.loop, then](const Result<rpc::Reply<Method>>& reply) {
                         loop.post([then, reply] { then(reply); });
                       });
}

void ReplicaSender::advance() {
  if (!is_up()) {
    return;
  }
  std::map<std::string, std::vector<std::pair<SlotPool::Ring, std::shared_ptr<StagedSave>>>> held;
  for (const SlotPool::Ring& ring : pool_.rings()) {
    for (const RingEntry& entry : ring->entries) {
      if (entry.save && !directory_id_of(*ring, *entry.save).empty()) {
        held[entry.save->destination.store().identity()].emplace_back(ring, entry.save);
      }
    }
  }
  std::erase_if(schedules_, [&](const auto& schedule) { return !held.contains(schedule.first); });
  for (const auto& [directory, saves] : held) {
    advance(schedules_[directory], saves);
  }
}

void ReplicaSender::advance(
    Schedule& schedule,
    const std::vector<std::pair<SlotPool::Ring, std::shared_ptr<StagedSave>>>& held) {
  const Instant now = context_.clock.now();
  if (now < schedule.not_before) {
    return;
  }
  const auto is_unsent = [&](const auto& one) {
    return one.second->info.same_save(schedule.round) && one.second->replica != Replica::kSent;
  };
  if (std::ranges::none_of(held, is_unsent)) {
    const StagedSave& newest = *std::ranges::max(held, {}, [](const auto& one) {
                                  return one.second->info.saved_at;
                                }).second;
    const bool same_attempt = newest.info.attempt == schedule.round.attempt;
    if (std::exchange(schedule.is_sending, false)) {
      const uint64_t behind =
          newest.info.sequence - std::min(newest.info.sequence, schedule.round.sequence);
      schedule.took = now - schedule.began;
      schedule.stride = same_attempt ? std::bit_ceil(behind + 1) : 1;
    }
    // Once saves have paused, there is time for the newest whatever its number.
    const bool has_paused = now - newest.sealed_at > std::max<Duration>(2 * schedule.took, 1s);
    if (newest.info.same_save(schedule.round) ||
        (same_attempt && newest.info.sequence % schedule.stride != 0 && !has_paused)) {
      return;
    }
    schedule.round = newest.info;
  }
  for (const auto& [ring, save] : held) {
    if (save->info.same_save(schedule.round) && save->replica == Replica::kNone &&
        save->image()->is_scanned()) {
      schedule.began = std::exchange(schedule.is_sending, true) ? schedule.began : now;
      save->replica = Replica::kSending;
      ring->replicated_as = {save->destination.store().path(), directory_id_of(*ring, *save)};
      offer(transfers_.emplace_back(
          std::make_shared<Transfer>(save, ring, save->image()->size().count)));
    }
  }
}

void ReplicaSender::offer(const std::shared_ptr<Transfer>& transfer) {
  const StagedSave& save = *transfer->save;
  if (!save.image() || std::ranges::count(transfers_, transfer) == 0) {
    finish(transfer, {});
    return;
  }
  rpc::Request<schema::StagerReplicate> request;
  write_snapshot(save, save.destination.claim()->writer(), request->initSnapshot());
  request->setSize(transfer->size);
  request->setFileChecksum(save.image()->file_crc());
  send<schema::StagerReplicate>(*copies_, request, kPieceTime, [this, transfer](const auto& reply) {
    if (!reply) {
      finish(transfer, reply.error());
    } else if (transfer->ticket = (*reply)->getTicket(); transfer->ticket == 0) {
      context_.loop.after(kAskAgain, [this, transfer] { offer(transfer); });
    } else {
      send_pieces();
    }
  });
}

void ReplicaSender::send_pieces() {
  while (pieces_in_flight_ < kPiecesInFlight && !is_pausing_) {
    const auto next = std::ranges::find_if(transfers_, [](const auto& transfer) {
      return transfer->ticket != 0 && transfer->sent < transfer->size;
    });
    if (next == transfers_.end()) {
      return;
    }
    if (const Instant now = context_.clock.now(); now < next_piece_) {
      is_pausing_ = true;
      context_.loop.after(next_piece_ - now, [this] {
        is_pausing_ = false;
        send_pieces();
      });
    } else {
      send_piece(std::shared_ptr(*next));
    }
  }
}

void ReplicaSender::send_piece(const std::shared_ptr<Transfer>& transfer) {
  const StagedSave& save = *transfer->save;
  if (!save.image()) {
    finish(transfer, {});
    return;
  }
  const trace::Span span("replicate", transfer->sent == 0 ? save.sealed_by : rpc::RequestId{});
  const uint64_t size =
      std::min({transfer->size - transfer->sent, kLargestPiece.count, rate_.count / 16});
  rpc::Request<schema::StagerAppend> request;
  request->setTicket(transfer->ticket);
  request->setOffset(transfer->sent);
  request->setBytes(rpc::data(save.image()->slot().memory.bytes().subspan(transfer->sent, size)));
  transfer->sent += size;
  ++pieces_in_flight_;
  next_piece_ = std::max(next_piece_, context_.clock.now() - kBurst) +
                from_seconds(static_cast<double>(size) / static_cast<double>(rate_.count));
  context_.metrics.sent_bytes.Increment(static_cast<double>(size));
  send<schema::StagerAppend>(
      *copies_, request, kPieceTime,
      [this, transfer, is_last = transfer->sent == transfer->size](const auto& reply) {
        --pieces_in_flight_;
        if (!reply || is_last) {
          finish(transfer, reply ? Status() : reply.error());
        }
        send_pieces();
      });
}

void ReplicaSender::finish(const std::shared_ptr<Transfer>& transfer, const Status& outcome) {
  if (transfers_.remove(transfer) == 0) {
    return;
  }
  StagedSave& save = *transfer->save;
  const bool arrived = outcome && transfer->sent == transfer->size;
  save.replica = arrived ? Replica::kSent : Replica::kNone;
  if (arrived) {
    transfer->ring->replicated_at = save.info.saved_at;
    context_.metrics.replicas_sent.Increment();
    last_failure_.clear();
  } else {
    context_.metrics.replicas_failed.Increment();
  }
  if (!outcome) {
    // After a pause, start again with whichever save is the newest by then.
    schedules_[save.destination.store().identity()] = {.not_before =
                                                           context_.clock.now() + kAfterFailure};
    if (std::exchange(last_failure_, outcome.error().message) != outcome.error().message) {
      log::warning("{} was not replicated: {}", save.destination.path(), outcome.error().message);
    }
  }
  context_.slots_changed.notify();
}

void ReplicaSender::sync() {
  if (!queries_ || std::exchange(is_syncing_, true)) {
    return;
  }
  std::vector<SlotPool::Ring> rings;
  std::ranges::copy_if(pool_.rings(), std::back_inserter(rings), [](const SlotPool::Ring& ring) {
    if (const StagedSave* newest = ring->newest()) {
      ring->replicated_as = {newest->destination.store().path(), directory_id_of(*ring, *newest)};
    }
    return !ring->entries.empty() && !ring->replicated_as.directory_id.empty();
  });
  rpc::Request<schema::StagerSync> request;
  request->setOrigin(origin_);
  auto list = request->initRings(static_cast<unsigned>(rings.size()));
  std::vector<uint64_t> believed;
  for (unsigned i = 0; i < list.size(); ++i) {
    const SlotPool::Ring& ring = rings[i];
    ring->note_commits();
    list[i].setDirectory(rpc::data(ring->replicated_as.path.native()));
    list[i].setDirectoryId(ring->replicated_as.directory_id);
    list[i].setRank(ring->rank);
    list[i].setCommittedAt(ring->committed_at);
    believed.push_back(ring->replicated_at);
  }
  send<schema::StagerSync>(*queries_, request, kSilenceAllowed, [=, this](const auto& reply) {
    is_syncing_ = false;
    if (!reply && reply.error().code == Code::kCancelled) {
      // The sync was with a former peer, so its failure says nothing of the present one.
      return;
    }
    note_peer(reply ? Status() : reply.error());
    for (unsigned i = 0; i < rings.size(); ++i) {
      SlotRing& ring = *rings[i];
      const bool is_known = reply && i < (*reply)->getNewest().size();
      const uint64_t newest = is_known ? (*reply)->getNewest()[i] : 0;
      if (ring.replicated_at != believed[i]) {
        // A copy has arrived since the request was sent, so the answer is out of date.
        continue;
      }
      ring.replicated_at = newest;
      for (const RingEntry& entry : ring.entries) {
        if (is_known && entry.save && entry.save->replica == Replica::kSent &&
            entry.save->info.saved_at > newest) {
          // The peer has lost it, by a restart or for lack of memory, so send it again.
          entry.save->replica = Replica::kNone;
        }
      }
    }
  });
}

void ReplicaSender::note_peer(const Status& state) {
  context_.metrics.peer_down.Set(state ? 0 : 1);
  if (std::exchange(is_up_, state.ok()) == state.ok()) {
    return;
  }
  if (state) {
    log::info("the peer is back");
  } else {
    log::warning("going on without the peer: {}", state.error().message);
  }
}

}  // namespace stoker::checkpoint
