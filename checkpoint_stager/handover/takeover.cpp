#include "checkpoint_stager/handover/takeover.h"

#include <set>

#include "checkpoint_stager/memory/slot_memory.h"
#include "checkpoint_stager/save/save_messages.h"
#include "common/process/process_watch.h"
#include "services/contracts/checkpoint/wire.h"
#include "services/host/log.h"

namespace stoker::checkpoint {

Takeover::Takeover(StagerContext& context, SlotPool& pool, AttemptTable& attempts)
    : context_(context), pool_(pool) {
  std::set<std::pair<pid_t, std::shared_ptr<Attempt>>> trainers;
  for (DescriptorStore::Kept& kept : context.descriptor_store.open()) {
    const Status taken = [&]() -> Status {
      STOKER_ASSIGN(const WriterOptions writer, read_options(kept.snapshot->getWriter()));
      const std::shared_ptr<Attempt> attempt = attempts.find(writer);
      trainers.emplace(kept.snapshot->getPid(), attempt);
      return adopt_save(kept, writer, *attempt);
    }();
    if (!taken) {
      log::info("dropped a slot of the last stager: {}", taken.error().message);
      context.descriptor_store.forget(kept.slot);
    }
  }
  rings_.clear();
  for (const auto& [pid, attempt] : trainers) {
    flush_at_death(pid, attempt);
  }
}

Status Takeover::adopt_save(DescriptorStore::Kept& kept, const WriterOptions& writer,
                            Attempt& attempt) {
  const auto seal = kept.snapshot->getSave();
  std::vector<Fd> none;
  STOKER_ASSIGN(DirectoryView directory, read_view(seal.getTarget().getDirectory(), none));
  directory.descriptor = kept.directory;
  STOKER_ASSIGN(const auto slot, adopt_slot(kept.slot, std::move(kept.memory)));
  STOKER_ASSIGN(auto plan, read_plan(seal.getPlan()));
  STOKER_ASSIGN(auto image, read_image(slot, std::move(plan), seal));
  STOKER_ASSIGN(const auto save,
                read_snapshot(context_, kept.snapshot.get(), directory, Claim::Holder::kSuccessor));
  const bool is_committed = slot->stamp() == ~seal.getStamp();
  if (!is_committed && slot->stamp() != seal.getStamp()) {
    return fail(Code::kNotFound, "step {} was being overwritten", save->info.step);
  }

  SlotPool::Ring& ring = rings_[{directory.identity, save->rank}];
  if (!ring) {
    ring = pool_.add_ring(writer, SlotRing::Holder::kNobody);
  }
  pool_.adopt(*ring, slot).save = save;
  save->take_image(std::move(image));
  save->frame_and_scan();
  if (const std::shared_ptr<Claim> claim = save->destination.claim()) {
    keep_lease(context_, claim);
  }
  if (is_committed) {
    save->find_committed();
  }
  attempt.add(save, seal.getDurable());
  log::info("took over rank {}'s {}", save->rank, save->destination.path());
  return {};
}

void Takeover::flush_at_death(pid_t trainer, const std::shared_ptr<Attempt>& attempt) {
  Result<Fd> process = watch_process(trainer);
  const int descriptor = process ? process->get() : -1;
  const auto died = [this, descriptor, attempt] {
    attempt->flush_all();
    context_.loop.unwatch(descriptor);
    trainers_.erase(descriptor);
  };
  if (process && context_.loop.watch(descriptor, died)) {
    trainers_[descriptor] = *std::move(process);
  } else {
    attempt->flush_all();
  }
}

}  // namespace stoker::checkpoint
