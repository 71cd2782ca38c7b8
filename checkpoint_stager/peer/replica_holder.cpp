#include "checkpoint_stager/peer/replica_holder.h"

#include <algorithm>

#include "checkpoint_stager/retry_on_exhaustion.h"
#include "checkpoint_stager/save/save_messages.h"
#include "checkpoint_stager/storage/commit.h"
#include "common/catching.h"
#include "common/random.h"
#include "services/contracts/checkpoint/wire.h"
#include "services/host/log.h"

namespace stoker::checkpoint {
namespace {

/// A host sends a sync every second, and counts as lost after this much silence.
constexpr Duration kSenderSilenceAllowed = 5s;
constexpr Duration kHostCheckPeriod = 500ms;

bool is_ahead_of_storage(const RingEntry& entry) {
  return entry.save && entry.save->state() == StagedSave::State::kHeld;
}

/// Writes a replica's part and tries to commit it. Returns whether storage now has that save
/// committed, or a later one. It blocks.
Result<bool> store_replica(const Destination& destination, const PartName& part,
                           const PartSource& source, host::Counter& written) {
  StepStore& store = destination.store();
  STOKER_ASSIGN(const Listing listing,
                list_directory(store.files(), store.path(), StepNames::kOwn,
                               ListingScope::recent(ListingScope::Depth::kFolders)));
  if (std::ranges::any_of(listing.steps, [&](const Step& step) {
        // Within one attempt, compare sequence numbers, which do not depend on the hosts' clocks.
        return step.status == StepStatus::kCommitted &&
               (step.save.attempt == part.save.attempt ? step.save.sequence >= part.save.sequence
                                                       : step.save.saved_at >= part.save.saved_at);
      })) {
    return true;
  }
  STOKER_TRY(write_part(destination, part, source));
  written.Increment();
  const CommitStatus status = try_commit(destination, part);
  if (status.state > CommitStatus::State::kWaiting) {
    return status.refusal.error;
  }
  return status.state != CommitStatus::State::kWaiting;
}

void finish_replica_write(StagedSave& save, const Result<bool>& stored) {
  if (stored) {
    save.finish_write();
    if (*stored) {
      save.commit();
    }
    return;
  }
  // These errors may be transient, so the write is tried again. Any other means that the directory
  // is gone, is on a disk that only the lost host sees, or belongs to another job now.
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
  context.loop.every(kHostCheckPeriod, [this] { check_hosts(); });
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
  // The other host's identity for the directory means nothing here, and the peer uses credentials
  // of its own.
  directory = {.path = directory.path, .identity = "replica", .modes = directory.modes};
  STOKER_ASSIGN(auto save, read_snapshot(context_, call.request().getSnapshot(), directory,
                                         Claim::Holder::kPeer));
  const WriterOptions writer = save->destination.claim()->writer();
  RemoteRing& remote = remote_rings_[{directory.path, seal.getDirectoryId(), save->rank}];
  if (!remote.ring) {
    remote.ring = pool_.add_ring(writer, SlotRing::Holder::kOtherHost);
  }
  // The ring may be left from an earlier job in the same directory.
  remote.ring->job = writer.job;
  note_contact(remote, call.peer().session);
  if (remote.incoming && remote.incoming->is_whole()) {
    // The previous replica is still being checksummed, so the sender must ask again.
    return 0U;
  }
  remote.incoming.reset();
  STOKER_ASSIGN(auto slot, pool_.acquire_for_replica(remote.ring, size + Slot::kStampSize));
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
  remote.incoming = {random_u64() | 1U, std::move(save), call.request().getFileChecksum()};
  return remote.incoming->ticket;
}

void ReplicaHolder::serve(const rpc::Call<schema::StagerAppend>& call) {
  const auto found = std::ranges::find_if(remote_rings_, [&](const auto& entry) {
    return entry.second.incoming && entry.second.incoming->ticket == call.request().getTicket();
  });
  if (found == remote_rings_.end()) {
    call.fail(fail(Code::kNotFound, "the peer has given that replica up"));
    return;
  }
  IncomingReplica& incoming = *found->second.incoming;
  const std::shared_ptr<Image> image = incoming.save->image();
  const ByteView bytes = bytes_of(rpc::view(call.request().getBytes()));
  if (bytes.empty() || call.request().getOffset() != incoming.received ||
      bytes.size() > image->size().count - incoming.received) {
    call.fail(fail(Code::kInvalidArgument, "a piece of a replica is out of place"));
    return;
  }
  std::copy_n(bytes.data(), bytes.size(), image->slot().memory.data() + incoming.received);
  incoming.received += bytes.size();
  found->second.last_contact = context_.clock.now();
  if (!incoming.is_whole()) {
    call.reply();
    return;
  }
  incoming.save->frame_and_scan([this, ring_id = found->first, call] { accept(ring_id, call); });
}

void ReplicaHolder::accept(const RingId& ring_id, const rpc::Call<schema::StagerAppend>& call) {
  RemoteRing& remote = remote_rings_.at(ring_id);
  const IncomingReplica incoming = *std::exchange(remote.incoming, std::nullopt);
  RingEntry* const entry = remote.ring->find(incoming.save->image()->slot().id);
  if (entry == nullptr) {
    call.fail(fail(Code::kOutOfMemory, "the peer needed the replica's memory"));
  } else if (incoming.save->image()->file_crc() != incoming.file_crc) {
    call.fail(fail(Code::kCorrupt, "the replica failed its checksum"));
  } else {
    entry->save = incoming.save;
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
    const auto found = remote_rings_.find(
        {rpc::view(rings[i].getDirectory()), rings[i].getDirectoryId(), rings[i].getRank()});
    if (found == remote_rings_.end()) {
      continue;
    }
    RemoteRing& remote = found->second;
    note_contact(remote, call.peer().session);
    remote.kept_for = call.peer().session;
    remote.listed_in = call.id();
    for (const RingEntry& entry : remote.ring->entries) {
      if (entry.save) {
        newest.set(i, std::max(newest[i], entry.save->info.saved_at));
      }
      if (is_ahead_of_storage(entry) && entry.save->info.saved_at <= rings[i].getCommittedAt()) {
        entry.save->find_committed();
      }
    }
  }
  // Drop the replicas of rings that this session no longer lists. A host that replaces a lost one
  // has a new session, so it cannot drop the replicas that it is about to restore from.
  for (auto& [ring_id, remote] : remote_rings_) {
    if (remote.kept_for == call.peer().session && remote.listed_in != call.id()) {
      remote.kept_for = {};
      pool_.drop_if(*remote.ring, [](const RingEntry&) { return true; });
    }
  }
  call.reply(std::move(reply));
  check_hosts();
}

void ReplicaHolder::note_contact(RemoteRing& remote, rpc::SessionId session) {
  remote.session = session;
  remote.last_contact = remote.ring->idle_since = context_.clock.now();
}

void ReplicaHolder::end_session(rpc::SessionId session) {
  for (auto& [ring_id, remote] : remote_rings_) {
    if (remote.session == session) {
      remote.last_contact = {};
    }
  }
  check_hosts();
}

void ReplicaHolder::await_hosts(const Path& directory, std::function<void()> done) {
  waiters_.push_back({directory, context_.clock.now(), std::move(done)});
  check_hosts();
}

void ReplicaHolder::check_hosts() {
  std::vector<std::shared_ptr<StagedSave>> stranded;
  for (auto& [ring_id, remote] : remote_rings_) {
    const bool is_lost = context_.clock.now() - remote.last_contact > kSenderSilenceAllowed;
    for (const RingEntry& entry : remote.ring->entries) {
      if (is_lost && is_ahead_of_storage(entry)) {
        stranded.push_back(entry.save);
      }
    }
  }
  // Newest first, since the others are not needed if that commits.
  std::ranges::sort(stranded, std::greater(), [](const auto& save) { return save->info.saved_at; });
  for (const auto& save : stranded) {
    write_for_lost_host(save);
  }
  std::erase_if(remote_rings_, [](const auto& entry) {
    const RemoteRing& remote = entry.second;
    return remote.ring->entries.empty() && !(remote.incoming && remote.incoming->is_whole()) &&
           !remote.ring->growth_failure;
  });

  for (Waiter& waiting : std::exchange(waiters_, {})) {
    const bool is_in_doubt = std::ranges::any_of(remote_rings_, [&](const auto& entry) {
      return entry.first.directory == waiting.directory &&
             entry.second.last_contact < waiting.since &&
             std::ranges::any_of(entry.second.ring->entries, is_ahead_of_storage);
    });
    is_in_doubt ? waiters_.push_back(std::move(waiting)) : waiting.done();
  }
}

void ReplicaHolder::write_for_lost_host(const std::shared_ptr<StagedSave>& save) {
  save->is_due = true;
  context_.queues.submit(
      save->destination.store().queue(),
      [&context = context_, save, source = *save->start_write(), destination = save->destination,
       part = save->part(Author::kPeer)] {
        const Result<bool> stored = catching([&] {
          return store_replica(destination, part, source, context.metrics.replicas_rescued);
        });
        retry_on_exhaustion(
            [&] { context.loop.post([save, stored] { finish_replica_write(*save, stored); }); });
      });
}

}  // namespace stoker::checkpoint
