#include "checkpoint_stager/lending.h"

#include <algorithm>
#include <set>

#include "checkpoint_stager/claim.h"

namespace stoker::checkpoint {
namespace {

bool is_within(const Path& path, const Path& ancestor) {
  return std::ranges::mismatch(ancestor, path).in1 == ancestor.end();
}

bool belongs(const Place& place, const Path& path) {
  return place.save && !place.save->image->is_archive() &&
         (place.save->destination.target == path || place.save->destination.parent() == path);
}

bool is_ahead_of_storage(const Staged& save, const SlotRing& ring) {
  return std::ranges::none_of(ring.places, [&](const Place& place) {
    return place.save && place.save->phase == Staged::Phase::kCommitted &&
           place.save->info.saved_at >= save.info.saved_at;
  });
}

}  // namespace

void Lending::settle(const rpc::Call<schema::StagerSettle>& call) {
  const Path path = rpc::view(call.request().getPath());
  workshop_.lanes.after(
      [&](const Path& lane) { return lane == path.parent_path() || is_within(lane, path); },
      // Through the loop, behind the news of those writes.
      [&loop = workshop_.loop, call] { loop.post([call] { call.reply(); }); });
}

void Lending::list(const rpc::Call<schema::StagerList>& call) {
  const Path path = rpc::view(call.request().getPath());
  std::set<std::pair<Path, std::string>> directories;
  for (const auto& [key, ring] : pool_.rings()) {
    for (const Place& place : ring->places) {
      if (belongs(place, path) && !place.save->destination.stands_alone()) {
        directories.emplace(key.first, place.save->destination.directory_id);
      }
    }
  }
  // Snapshots go with the directory that they were saved for.
  workshop_.lanes.submit(path / kControlName, [this, call, path, directories]() mutable {
    std::erase_if(directories, [&](const auto& directory) {
      const Result<std::string> id = read_directory_id(workshop_.files, directory.first);
      return !id || *id == directory.second;
    });
    workshop_.loop.post([this, call, path, deleted = std::move(directories)] {
      for (const auto& [key, ring] : pool_.rings()) {
        const size_t before = ring->places.size();
        pool_.drop_if(*ring, [&](const Place& place) {
          return place.save && deleted.contains({place.save->destination.parent(),
                                                 place.save->destination.directory_id});
        });
        ring->must_claim = ring->must_claim || ring->places.size() != before;
      }
      answer_list(call, path);
      workshop_.changed();
    });
  });
}

void Lending::answer_list(const rpc::Call<schema::StagerList>& call, const Path& path) const {
  std::vector<std::pair<const Staged*, bool>> found;
  for (const auto& [key, ring] : pool_.rings()) {
    for (const Place& place : ring->places) {
      if (belongs(place, path)) {
        found.emplace_back(place.save.get(), !place.save->destination.stands_alone() &&
                                                 is_ahead_of_storage(*place.save, *ring));
      }
    }
  }
  rpc::Outgoing<schema::StagerList::Reply> reply;
  auto parts = reply->initParts(static_cast<unsigned>(found.size()));
  for (unsigned i = 0; i < parts.size(); ++i) {
    const auto [save, is_ahead] = found[i];
    parts[i].setAttempt(save->info.attempt);
    parts[i].setSequence(save->info.sequence);
    parts[i].setStep(save->info.step);
    parts[i].setWorldSize(save->info.world_size);
    parts[i].setSavedAt(save->info.saved_at);
    parts[i].setPath(rpc::data(save->destination.target.native()));
    parts[i].setAheadOfStorage(is_ahead);
  }
  call.reply(std::move(reply));
}

void Lending::borrow(const rpc::Call<schema::StagerBorrow>& call) {
  const auto request = call.request();
  const SaveInfo wanted{request.getAttempt(), request.getSequence()};
  for (const auto& [key, ring] : pool_.rings()) {
    for (const Place& place : ring->places) {
      const std::shared_ptr<Staged>& save = place.save;
      if (!save || !save->info.same_save(wanted) || save->rank != request.getRank()) {
        continue;
      }
      ++save->borrowers;
      loans_.emplace(call.peer().session, save);
      workshop_.instruments.parts_lent.Increment();
      // Queued behind the image's own framing, which it waits for.
      workshop_.framers.submit([call, image = save->image, info = save->info, rank = save->rank] {
        Result<Fd> memory = duplicate(image->slot().memory.descriptor());
        if (!memory) {
          call.fail(memory.error());
          return;
        }
        rpc::Outgoing<schema::StagerBorrow::Reply> reply;
        reply->setIndex(rpc::data(image->index(info, rank)));
        reply.attach(*std::move(memory));
        call.reply(std::move(reply));
      });
      return;
    }
  }
  call.fail(fail(Code::kNotFound, "rank {}'s snapshot is no longer in memory", request.getRank()));
}

void Lending::take_back(rpc::SessionId session) {
  const auto [first, last] = loans_.equal_range(session);
  std::for_each(first, last, [](const auto& loan) { --loan.second->borrowers; });
  loans_.erase(first, last);
}

}  // namespace stoker::checkpoint
