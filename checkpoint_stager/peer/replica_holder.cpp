#include "checkpoint_stager/peer/replica_holder.h"

#include <algorithm>

#include "checkpoint_stager/insist.h"
#include "checkpoint_stager/save/save_messages.h"
#include "checkpoint_stager/storage/commit.h"
#include "common/catching.h"
#include "common/random.h"
#include "services/contracts/checkpoint/wire.h"
#include "services/host/log.h"

namespace stoker::checkpoint {
namespace {

/// A host speaks every second.
constexpr Duration kSenderSilenceAllowed = 5s;
constexpr Duration kTendPeriod = 500ms;

bool is_ahead_of_storage(const Place& place) {
  return place.save && place.save->state() == StagedSave::State::kHeld;
}

/// Returns whether storage now has that save, or a later one.
Result<bool> write_for_its_host(const Destination& destination, const PartName& part,
                                const PartSource& source, host::Counter& written) {
  StepStore& store = destination.store();
  STOKER_ASSIGN(const Listing listing,
                list_directory(store.files(), store.path(), StepNames::kOwn));
  if (std::ranges::any_of(listing.steps, [&](const Step& step) {
        // Within an attempt, the hosts' clocks need not be trusted.
        return step.status == StepStatus::kCommitted &&
               (step.save.attempt == part.save.attempt ? step.save.sequence >= part.save.sequence
                                                       : step.save.saved_at >= part.save.saved_at);
      })) {
    return true;
  }
  STOKER_TRY(write_part(destination, part, source));
  written.Increment();
  const CommitStatus status = try_commit(destination, part, true);
  if (status.state > CommitStatus::State::kWaiting) {
    return status.refusal.error;
  }
  return status.state != CommitStatus::State::kWaiting;
}

void conclude_rescue(StagedSave& save, const Result<bool>& stored) {
  if (stored) {
    save.finish_write();
    if (*stored) {
      save.commit();
    }
    return;
  }
  // The directory may be gone, on a disk that only the lost host sees, or in other hands.
  if (const Code code = stored.error().code; code == Code::kOutage || code == Code::kStorageError ||
                                             code == Code::kOverloaded ||
                                             code == Code::kOutOfMemory || code == Code::kTimeout) {
    save.postpone();
    return;
  }
  log::warning("cannot write rank {}'s replica of {}: {}", save.rank, save.destination.path(),
               stored.error().message);
  save.abandon_write();
  save.refuse({stored.error()});
}

}  // namespace

ReplicaHolder::ReplicaHolder(StagerContext& context, SlotPool& pool, uint64_t origin)
    : context_(context), pool_(pool), origin_(origin) {
  context.loop.every(kTendPeriod, [this] { tend(); });
}

void ReplicaHolder::serve(const rpc::Call<schema::StagerReplicate>& call) {
  const Result<uint64_t> ticket = receive(call);
  if (!ticket) {
    call.fail(ticket.error());
    return;
  }
  rpc::Outgoing<schema::StagerReplicate::Reply> reply;
  reply->setTicket(*ticket);
  call.reply(std::move(reply));
}

Result<uint64_t> ReplicaHolder::receive(const rpc::Call<schema::StagerReplicate>& call) {
  const auto seal = call.request().getSnapshot().getSave();
  const Bytes size{call.request().getSize()};
  if (!seal.getTarget().isStep() || seal.getDirectoryId() == "" || seal.hasChecksums() ||
      size.count > INT64_MAX) {
    return fail(Code::kInvalidArgument, "only a step is replicated, and with no checksums");
  }
  std::vector<Fd> none;
  STOKER_ASSIGN(DirectoryView directory, read_view(seal.getTarget().getDirectory(), none));
  // The other host's key means nothing here, and the peer uses credentials of its own.
  directory = {.path = directory.path, .key = "replica", .modes = directory.modes};
  STOKER_ASSIGN(auto save, read_snapshot(context_, call.request().getSnapshot(), directory,
                                         Claim::Holder::kPeer));
  Source& source = sources_[{directory.path, seal.getDirectoryId(), save->rank}];
  if (!source.ring) {
    source.ring = pool_.add_ring(save->rank, SlotRing::Holder::kOtherHost);
  }
  hear(source, call.peer().session);
  if (source.arrival && source.arrival->is_whole()) {
    return 0U;  // Its slot is being checked.
  }
  source.arrival.reset();
  STOKER_ASSIGN(auto slot, pool_.acquire_for_replica(source.ring, size + Slot::kStampSize));
  if (!slot) {
    return 0U;
  }
  STOKER_ASSIGN(auto plan, read_plan(seal.getPlan()));
  STOKER_ASSIGN(auto image, read_image(std::move(slot), std::move(plan), seal));
  save->take_image(std::move(image));
  if (save->image()->size() != size) {
    return fail(Code::kInvalidArgument, "a replica of {} has a plan for {}", size,
                save->image()->size());
  }
  source.arrival = {random_u64() | 1U, std::move(save), call.request().getFileChecksum()};
  return source.arrival->ticket;
}

void ReplicaHolder::serve(const rpc::Call<schema::StagerAppend>& call) {
  const auto found = std::ranges::find_if(sources_, [&](const auto& entry) {
    return entry.second.arrival && entry.second.arrival->ticket == call.request().getTicket();
  });
  if (found == sources_.end()) {
    call.fail(fail(Code::kNotFound, "the peer has given that replica up"));
    return;
  }
  Arrival& arrival = *found->second.arrival;
  const std::shared_ptr<Image> image = arrival.save->image();
  const ByteView bytes = bytes_of(rpc::view(call.request().getBytes()));
  if (bytes.empty() || call.request().getOffset() != arrival.received ||
      bytes.size() > image->size().count - arrival.received) {
    call.fail(fail(Code::kInvalidArgument, "a piece of a replica is out of place"));
    return;
  }
  std::copy_n(bytes.data(), bytes.size(), image->slot().memory.data() + arrival.received);
  arrival.received += bytes.size();
  found->second.heard = context_.clock.now();
  if (!arrival.is_whole()) {
    call.reply();
    return;
  }
  arrival.save->examine([this, key = found->first, call] { accept(key, call); });
}

void ReplicaHolder::accept(const Key& key, const rpc::Call<schema::StagerAppend>& call) {
  Source& source = sources_.at(key);
  const Arrival arrival = *std::exchange(source.arrival, std::nullopt);
  Place* const place = source.ring->find(arrival.save->image()->slot().id);
  if (place == nullptr) {
    call.fail(fail(Code::kOutOfMemory, "the peer needed the replica's memory"));
  } else if (arrival.save->image()->file_crc() != arrival.file_crc) {
    call.fail(fail(Code::kCorrupt, "the replica failed its checksum"));
  } else {
    place->save = arrival.save;
    call.reply();
  }
}

void ReplicaHolder::serve(const rpc::Call<schema::StagerSync>& call) {
  if (call.request().getOrigin() == origin_) {
    call.fail(fail(Code::kInvalidArgument, "stager.peer is this very stager"));
    return;
  }
  const auto rings = call.request().getRings();
  rpc::Outgoing<schema::StagerSync::Reply> reply;
  auto newest = reply->initNewest(rings.size());
  for (unsigned i = 0; i < rings.size(); ++i) {
    const auto found = sources_.find(
        {rpc::view(rings[i].getDirectory()), rings[i].getDirectoryId(), rings[i].getRank()});
    if (found == sources_.end()) {
      continue;
    }
    Source& source = found->second;
    hear(source, call.peer().session);
    source.kept_for = call.peer().session;
    source.listed_in = call.id();
    for (const Place& place : source.ring->places) {
      if (place.save) {
        newest.set(i, std::max(newest[i], place.save->info.saved_at));
      }
      if (is_ahead_of_storage(place) && place.save->info.saved_at <= rings[i].getCommittedAt()) {
        place.save->find_committed();
      }
    }
  }
  // A host that has replaced a lost one speaks in another session, and drops nothing of that one's.
  for (auto& [key, source] : sources_) {
    if (source.kept_for == call.peer().session && source.listed_in != call.id()) {
      source.kept_for = {};
      pool_.drop_if(*source.ring, [](const Place&) { return true; });
    }
  }
  call.reply(std::move(reply));
  tend();
}

void ReplicaHolder::hear(Source& source, rpc::SessionId session) {
  source.session = session;
  source.heard = source.ring->idle_since = context_.clock.now();
}

void ReplicaHolder::end_session(rpc::SessionId session) {
  for (auto& [key, source] : sources_) {
    if (source.session == session) {
      source.heard = {};
    }
  }
  tend();
}

void ReplicaHolder::settle(const Path& directory, std::function<void()> done) {
  settling_.push_back({directory, context_.clock.now(), std::move(done)});
  tend();
}

void ReplicaHolder::tend() {
  std::vector<std::shared_ptr<StagedSave>> stranded;
  for (auto& [key, source] : sources_) {
    const bool is_lost = context_.clock.now() - source.heard > kSenderSilenceAllowed;
    for (const Place& place : source.ring->places) {
      if (is_lost && is_ahead_of_storage(place)) {
        stranded.push_back(place.save);
      }
    }
  }
  // Newest first, since the others are not needed if that commits.
  std::ranges::sort(stranded, std::greater(), [](const auto& save) { return save->info.saved_at; });
  for (const auto& save : stranded) {
    rescue(save);
  }
  std::erase_if(sources_, [](const auto& entry) {
    const Source& source = entry.second;
    return source.ring->places.empty() && !(source.arrival && source.arrival->is_whole()) &&
           !source.ring->growth_failure;
  });

  for (Settling& waiting : std::exchange(settling_, {})) {
    const bool is_in_doubt = std::ranges::any_of(sources_, [&](const auto& entry) {
      return entry.first.directory == waiting.directory && entry.second.heard < waiting.since &&
             std::ranges::any_of(entry.second.ring->places, is_ahead_of_storage);
    });
    is_in_doubt ? settling_.push_back(std::move(waiting)) : waiting.done();
  }
}

void ReplicaHolder::rescue(const std::shared_ptr<StagedSave>& save) {
  save->is_due = true;
  context_.queues.submit(
      save->destination.store().queue(),
      [&context = context_, save, source = *save->start_write(), destination = save->destination,
       part = save->part(Author::kPeer)] {
        const Result<bool> stored = catching([&] {
          return write_for_its_host(destination, part, source, context.metrics.replicas_rescued);
        });
        insist([&] { context.loop.post([save, stored] { conclude_rescue(*save, stored); }); });
      });
}

}  // namespace stoker::checkpoint
