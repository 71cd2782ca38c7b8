#include "checkpoint_stager/handover/final_flush.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "services/contracts/checkpoint/file_names.h"
#include "services/host/log.h"

namespace stoker::checkpoint {
namespace {

Status write_local_copy(FileSystem& files, const StagedSave& save, const Path& folder) {
  STOKER_TRY(files.make_directories(folder));
  const Destination copy(
      FolderDestination{std::make_shared<PosixStore>(files, DirectoryView{folder})});
  STOKER_TRY(write_part(copy, save.part(), save.image()));
  // If the job has ranks on other nodes, the step stays incomplete until someone puts their copies
  // beside this one.
  const CommitStatus status = try_commit(copy, save.part());
  return status.state > CommitStatus::State::kWaiting ? status.refusal.error
                                                      : files.sync_directory(folder);
}

}  // namespace

void flush_everything(StagerContext& context, SlotPool& pool, AttemptTable& attempts,
                      Deadline deadline, const std::function<void(const Unwritten&)>& done) {
  attempts.flush_all();
  const auto conclude = [&context, &pool, &attempts, deadline, done] {
    if (!attempts.any_in_outage() || deadline.expired()) {
      done(pool.unwritten());
      return;
    }
    context.loop.after(std::min(context.lease_time / 8, deadline.remaining()),
                       [=, &context, &pool, &attempts] {
                         flush_everything(context, pool, attempts, deadline, done);
                       });
  };
  context.queues.after([](const QueueName& queue) { return !queue.directory.empty(); },
                       [&loop = context.loop, conclude] { loop.post(conclude); });
}

std::string describe(const Unwritten& saves) {
  std::set<std::string> paths;
  for (const auto& save : saves) {
    paths.insert(save->destination.path());
  }
  return fmt::to_string(fmt::join(paths, ", "));
}

void write_local_copies(StagerContext& context, const Unwritten& saves, const Path& folder) {
  for (const auto& save : saves) {
    if (save->destination.as<FileDestination>() != nullptr) {
      // A lone file needs no copy, since its trainer is alive and submits it to the next stager.
      continue;
    }
    const Path copy = folder / save->info.attempt / step_directory_name(save->info.step);
    const Status written = write_local_copy(context.files, *save, copy);
    log::error("rank {}'s part of {} is not in storage; {}", save->rank, save->destination.path(),
               written ? fmt::format("a copy is in {}", copy) : written.error().message);
  }
}

}  // namespace stoker::checkpoint
