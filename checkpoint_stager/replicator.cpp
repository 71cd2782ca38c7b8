#include "checkpoint_stager/replicator.h"

#include <algorithm>
#include <bit>

#include "services/client/checkpoint/plan_wire.h"
#include "services/host/log.h"
#include "services/host/trace.h"

namespace stoker::checkpoint {
namespace {

using Copy = Staged::Copy;

constexpr Duration kSyncPeriod = 1s;
constexpr Duration kSilenceAllowed = 5s;
constexpr Duration kPieceTime = 1min;
constexpr Duration kAskAgain = 50ms;
constexpr Duration kAfterFailure = 1s;
/// How much unused rate may be made up for.
constexpr Duration kBurst = 20ms;
constexpr unsigned kPiecesInFlight = 4;
constexpr Bytes kLargestPiece = mebibytes(1);

}  // namespace

Replicator::Replicator(Workshop& workshop, SlotPool& pool, uint64_t origin)
    : workshop_(workshop), pool_(pool), origin_(origin) {
  workshop.loop.every(kSyncPeriod, [this] {
    sync();
    advance();
  });
}

void Replicator::set_peer(const std::optional<rpc::ChannelOptions>& peer) {
  for (const auto& transfer : std::list(transfers_)) {
    finish(transfer, Error{Code::kCancelled, "the peer has changed"});
  }
  for (const auto& [key, ring] : pool_.rings()) {
    ring->copied_at = 0;
    for (const Place& place : ring->places) {
      if (place.save) {
        place.save->copy = Copy::kNone;
      }
    }
  }
  queries_ = peer ? std::make_unique<rpc::Channel>(with_patience(*peer, kSilenceAllowed)) : nullptr;
  copies_ = peer ? std::make_unique<rpc::Channel>(*peer) : nullptr;
  note_peer({});
  sync();
}

template <class Method, class Then>
void Replicator::send(rpc::Channel& channel, rpc::Request<Method>& request, Duration time,
                      const Then& then) {
  channel.send<Method>(request, Deadline::after(time),
                       [&loop = workshop_.loop, then](const Result<rpc::Reply<Method>>& reply) {
                         loop.post([then, reply] { then(reply); });
                       });
}

void Replicator::advance() {
  if (!is_up()) {
    return;
  }
  std::map<std::string, std::vector<std::pair<SlotPool::Ring, std::shared_ptr<Staged>>>> held;
  for (const auto& [key, ring] : pool_.rings()) {
    for (const Place& place : ring->places) {
      if (!key.holds_replicas() && place.save && !place.save->destination.stands_alone()) {
        held[key.directory].emplace_back(ring, place.save);
      }
    }
  }
  std::erase_if(streams_, [&](const auto& stream) { return !held.contains(stream.first); });
  for (const auto& [directory, saves] : held) {
    advance(streams_[directory], saves);
  }
}

void Replicator::advance(
    Stream& stream, const std::vector<std::pair<SlotPool::Ring, std::shared_ptr<Staged>>>& held) {
  const Instant now = workshop_.clock.now();
  if (now < stream.not_before) {
    return;
  }
  const auto is_due = [&](const auto& one) {
    return one.second->info.same_save(stream.round) && one.second->copy != Copy::kSent;
  };
  if (std::ranges::none_of(held, is_due)) {
    const Staged& newest = *std::ranges::max(held, {}, [](const auto& one) {
                              return one.second->info.saved_at;
                            }).second;
    const bool same_attempt = newest.info.attempt == stream.round.attempt;
    if (std::exchange(stream.is_sending, false)) {
      const uint64_t behind =
          newest.info.sequence - std::min(newest.info.sequence, stream.round.sequence);
      stream.took = now - stream.began;
      stream.stride = same_attempt ? std::bit_ceil(behind + 1) : 1;
    }
    // Once saves have paused, there is time for the newest whatever its number.
    const bool has_paused = now - newest.sealed_at > std::max<Duration>(2 * stream.took, 1s);
    if (newest.info.same_save(stream.round) ||
        (same_attempt && newest.info.sequence % stream.stride != 0 && !has_paused)) {
      return;
    }
    stream.round = newest.info;
  }
  for (const auto& [ring, save] : held) {
    if (save->info.same_save(stream.round) && save->copy == Copy::kNone && save->image->framed()) {
      stream.began = std::exchange(stream.is_sending, true) ? stream.began : now;
      save->copy = Copy::kSending;
      offer(transfers_.emplace_back(
          std::make_shared<Transfer>(save, ring, save->image->size().count)));
    }
  }
}

void Replicator::offer(const std::shared_ptr<Transfer>& transfer) {
  const Staged& save = *transfer->save;
  if (!save.image || std::ranges::count(transfers_, transfer) == 0) {
    finish(transfer, {});
    return;
  }
  rpc::Request<schema::StagerReplicate> request;
  write_options({.directory = save.destination.parent(),
                 .attempt = save.info.attempt,
                 .rank = save.rank,
                 .world_size = save.info.world_size},
                request->initSnapshot().initWriter());
  save.describe(request->getSnapshot().initSave());
  request->setSize(transfer->size);
  request->setFileChecksum(save.image->file_crc());
  send<schema::StagerReplicate>(*copies_, request, kPieceTime, [this, transfer](const auto& reply) {
    if (!reply) {
      finish(transfer, reply.error());
    } else if (transfer->ticket = (*reply)->getTicket(); transfer->ticket == 0) {
      workshop_.loop.after(kAskAgain, [this, transfer] { offer(transfer); });
    } else {
      pump();
    }
  });
}

void Replicator::pump() {
  while (pieces_in_flight_ < kPiecesInFlight && !is_pausing_) {
    const auto next = std::ranges::find_if(transfers_, [](const auto& transfer) {
      return transfer->ticket != 0 && transfer->sent < transfer->size;
    });
    if (next == transfers_.end()) {
      return;
    }
    if (const Instant now = workshop_.clock.now(); now < next_piece_) {
      is_pausing_ = true;
      workshop_.loop.after(next_piece_ - now, [this] {
        is_pausing_ = false;
        pump();
      });
    } else {
      send_piece(std::shared_ptr(*next));
    }
  }
}

void Replicator::send_piece(const std::shared_ptr<Transfer>& transfer) {
  const Staged& save = *transfer->save;
  if (!save.image) {
    finish(transfer, {});
    return;
  }
  const trace::Span span("replicate", transfer->sent == 0 ? save.sealed_by : rpc::RequestId{});
  const uint64_t size =
      std::min({transfer->size - transfer->sent, kLargestPiece.count, rate_.count / 16});
  rpc::Request<schema::StagerAppend> request;
  request->setTicket(transfer->ticket);
  request->setOffset(transfer->sent);
  request->setBytes(rpc::data(save.image->slot().memory.bytes().subspan(transfer->sent, size)));
  transfer->sent += size;
  ++pieces_in_flight_;
  next_piece_ = std::max(next_piece_, workshop_.clock.now() - kBurst) +
                from_seconds(static_cast<double>(size) / static_cast<double>(rate_.count));
  workshop_.instruments.sent_bytes.Increment(static_cast<double>(size));
  send<schema::StagerAppend>(
      *copies_, request, kPieceTime,
      [this, transfer, is_last = transfer->sent == transfer->size](const auto& reply) {
        --pieces_in_flight_;
        if (!reply || is_last) {
          finish(transfer, reply ? Status() : reply.error());
        }
        pump();
      });
}

void Replicator::finish(const std::shared_ptr<Transfer>& transfer, const Status& outcome) {
  if (transfers_.remove(transfer) == 0) {
    return;
  }
  Staged& save = *transfer->save;
  const bool arrived = outcome && transfer->sent == transfer->size;
  save.copy = arrived ? Copy::kSent : Copy::kNone;
  if (arrived) {
    transfer->ring->copied_at = save.info.saved_at;
    workshop_.instruments.replicas_sent.Increment();
    last_failure_.clear();
  } else {
    workshop_.instruments.replicas_failed.Increment();
  }
  if (!outcome) {
    // Start again from what is newest by then.
    streams_[save.destination.parent()] = {.not_before = workshop_.clock.now() + kAfterFailure};
    if (std::exchange(last_failure_, outcome.error().message) != outcome.error().message) {
      log::warning("{} was not replicated: {}", save.destination.target, outcome.error().message);
    }
  }
  workshop_.loop.post(workshop_.changed);
}

void Replicator::sync() {
  if (!queries_ || std::exchange(is_syncing_, true)) {
    return;
  }
  std::vector<std::pair<SlotPool::Key, SlotPool::Ring>> rings;
  std::ranges::copy_if(pool_.rings(), std::back_inserter(rings), [](const auto& entry) {
    return !entry.first.holds_replicas() && !entry.second->places.empty() &&
           !entry.second->directory_id.empty();
  });
  rpc::Request<schema::StagerSync> request;
  request->setOrigin(origin_);
  auto list = request->initRings(static_cast<unsigned>(rings.size()));
  std::vector<uint64_t> believed;
  for (unsigned i = 0; i < list.size(); ++i) {
    const auto& [key, ring] = rings[i];
    list[i].setDirectory(rpc::data(key.directory));
    list[i].setDirectoryId(ring->directory_id);
    list[i].setRank(key.rank);
    list[i].setCommittedAt(ring->committed_at);
    believed.push_back(ring->copied_at);
  }
  send<schema::StagerSync>(*queries_, request, kSilenceAllowed, [=, this](const auto& reply) {
    is_syncing_ = false;
    if (!reply && reply.error().code == Code::kCancelled) {
      return;  // It was for a former peer.
    }
    note_peer(reply ? Status() : reply.error());
    for (unsigned i = 0; i < rings.size(); ++i) {
      SlotRing& ring = *rings[i].second;
      const bool is_known = reply && i < (*reply)->getNewest().size();
      const uint64_t newest = is_known ? (*reply)->getNewest()[i] : 0;
      if (ring.copied_at != believed[i]) {
        continue;  // A copy has arrived since this was asked.
      }
      ring.copied_at = newest;
      for (const Place& place : ring.places) {
        if (is_known && place.save && place.save->copy == Copy::kSent &&
            place.save->info.saved_at > newest) {
          place.save->copy = Copy::kNone;  // The peer has been restarted, or needed the memory.
        }
      }
    }
  });
}

void Replicator::note_peer(const Status& state) {
  workshop_.instruments.peer_down.Set(state ? 0 : 1);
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
