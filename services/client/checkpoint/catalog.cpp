#include "services/client/checkpoint/catalog.h"

#include <algorithm>

#include "services/contracts/checkpoint/control_files.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/step_policy.h"
#include "services/contracts/checkpoint/wire.h"
#include "services/stack/connect.h"

namespace stoker::checkpoint {
namespace {

constexpr Duration kCatalogConnectTime = 10s;

/// A stager that has died holds nothing, and storage still serves. One that hangs is an error,
/// since going on would pass over newer steps in silence.
bool is_gone(const Error& error) { return error.code == Code::kUnavailable; }

/// Sends `StagerSettle`, and returns the predecessor that the answer names, if any.
Result<std::string> settle(rpc::Channel* stager, const Path& path, bool for_restart) {
  if (stager == nullptr) {
    return std::string();
  }
  rpc::Request<schema::StagerSettle> request;
  request->setPath(rpc::data(path.native()));
  request->setForRestart(for_restart);
  if (const Result<DirectoryView> view = view_directory(path)) {
    request->setDirectoryKey(view->identity);
    write_account(view->account, request->initAccount(static_cast<unsigned>(view->account.size())));
  }
  const auto reply = stager->call<schema::StagerSettle>(request, Deadline::never());
  if (!reply) {
    return is_gone(reply.error()) ? Result<std::string>(std::string()) : reply.error();
  }
  return std::string(reply->get().getPredecessor());
}

/// Adds what memory holds to the steps that storage has. A save that was once committed is listed
/// only while storage still has it, so that a step which the user deletes stays deleted.
void merge(const SaveInMemory& held, bool may_be_staged, std::vector<Step>& steps) {
  const auto stored = std::ranges::find_if(
      steps, [&](const Step& step) { return step.save.same_save(held.step.save); });
  if (stored != steps.end()) {
    stored->in_memory = true;
    stored->at_peer = held.step.at_peer;
  } else if (may_be_staged && !held.is_behind_storage &&
             held.ranks.size() == held.step.save.world_size) {
    std::erase_if(steps, [&](const Step& step) {
      return step.path == held.step.path && step.status == StepStatus::kIncomplete;
    });
    steps.push_back(held.step);
  }
}

}  // namespace

Result<std::vector<SaveInMemory>> list_in_memory(rpc::Channel* stager, const Path& path) {
  std::vector<SaveInMemory> held;
  const Result<DirectoryView> view = view_directory(path);
  if (stager == nullptr || !view) {
    return held;  // Whatever is wrong with the directory shows when it is listed.
  }
  rpc::Request<schema::StagerList> request;
  request->setPath(rpc::data(path.native()));
  request->setDirectoryKey(view->identity);
  const auto reply = stager->call<schema::StagerList>(request, Deadline::never());
  if (!reply) {
    return is_gone(reply.error()) ? Result<std::vector<SaveInMemory>>(held) : reply.error();
  }
  for (const auto part : reply->get().getParts()) {
    const SaveInfo save{part.getAttempt(), part.getSequence(), part.getStep(), part.getWorldSize()};
    // Ranks that have fallen out of step give one number to saves of different steps.
    auto found = std::ranges::find_if(held, [&](const SaveInMemory& other) {
      return other.step.save.same_save(save) && other.step.save.step == save.step;
    });
    if (found == held.end()) {
      found = held.insert(found, {{.path = path / step_directory_name(save.step),
                                   .status = StepStatus::kStaged,
                                   .save = save,
                                   .in_memory = true,
                                   .is_left_behind = true},
                                  part.getDirectoryId()});
    }
    found->step.save.saved_at = std::max(found->step.save.saved_at, part.getSavedAt());
    found->ranks.insert(part.getRank());
    STOKER_ASSIGN(Quality quality, decode_quality(rpc::view(part.getQuality())));
    if (!quality.metrics.empty() && part.getRank() < found->rank_of_metrics) {
      found->step.save.quality = std::move(quality);
      found->rank_of_metrics = part.getRank();
    }
    if (part.getHasDiverged()) {
      found->diverged_ranks.insert(part.getRank());
    }
    found->step.nans.has_diverged = 2 * found->diverged_ranks.size() > save.world_size;
    found->step.has_failed = found->step.has_failed || part.getHasFailed();
    found->is_behind_storage = found->is_behind_storage || !part.getAheadOfStorage();
    found->step.is_left_behind =
        found->step.is_left_behind && part.getIsLeftBehind() && !part.getAtPeer();
    if (part.getAtPeer()) {
      found->step.at_peer.insert(part.getRank());
    }
  }
  return held;
}

std::shared_ptr<rpc::Channel> reach_running_stager(Stack stack) {
  stack.autostart = false;
  Result<rpc::ChannelOptions> options = channel_options(stack, Daemon::kStager);
  if (!options) {
    return nullptr;
  }
  auto channel = std::make_shared<rpc::Channel>(*std::move(options));
  const Result<uint64_t> session = channel->connect(Deadline::after(kCatalogConnectTime));
  return session || session.error().code == Code::kTimeout ? std::move(channel) : nullptr;
}

Status await_queued_writes(const Stack& stack, const Path& path) {
  STOKER_ASSIGN(const Path resolved, canonical_path(path));
  return await_queued_writes(reach_running_stager(stack).get(), resolved);
}

Status await_queued_writes(rpc::Channel* stager, const Path& path) {
  STOKER_TRY(settle(stager, path, false));
  return {};
}

Result<std::string> await_writes_unless_in_memory(rpc::Channel* stager, FileSystem& files,
                                                  const Path& directory) {
  STOKER_ASSIGN(std::string predecessor, settle(stager, directory, true));
  if (predecessor.empty()) {
    return predecessor;
  }
  // If another job has had the directory since, the newest step may be on its way from elsewhere.
  STOKER_ASSIGN(const std::string owner, read_owner(files, directory));
  return owner == predecessor ? Result<std::string>(predecessor) : settle(stager, directory, false);
}

Status await_left_step(rpc::Channel* stager, FileSystem& files, const Path& directory,
                       const SaveInfo& save) {
  STOKER_TRY(await_queued_writes(stager, directory));
  STOKER_ASSIGN(const std::vector<SaveInMemory> held, list_in_memory(stager, directory));
  STOKER_ASSIGN(const Listing stored,
                list_directory(files, directory, StepNames::kOwn, ListingScope::recent()));
  STOKER_ASSIGN(const std::string owner, read_owner(files, directory));
  const auto in_memory = std::ranges::find_if(
      held, [&](const SaveInMemory& other) { return other.step.save.same_save(save); });
  if (owner != save.attempt || latest_change(stored) >= save.saved_at ||
      (in_memory != held.end() && in_memory->is_behind_storage)) {
    return {};
  }
  for (const Step& step : stored.steps) {
    if (step.save.step == save.step && step.status == StepStatus::kUnreadable) {
      return *step.problem;
    }
    // A manifest that has been damaged no longer says whose it is, and hides no failed write.
    if (step.save.step == save.step && step.status == StepStatus::kDamaged &&
        in_memory == held.end()) {
      return {};
    }
  }
  return in_memory == held.end()
             ? fail(Code::kUnavailable,
                    "step {} was restored from the stager's memory, and is now neither there nor "
                    "in {}",
                    save.step, directory)
             : fail(Code::kStorageError,
                    "step {} was restored from the stager's memory, and cannot be written to {}; "
                    "the stager keeps it and goes on trying, and its log says why",
                    save.step, directory);
}

Result<Listing> list_steps(const Stack& stack, FileSystem& files, const Path& directory) {
  STOKER_ASSIGN(const Path resolved, canonical_path(directory));
  const std::shared_ptr<rpc::Channel> stager = reach_running_stager(stack);
  STOKER_ASSIGN(const std::vector<SaveInMemory> held, list_in_memory(stager.get(), resolved));
  STOKER_ASSIGN(Listing listing, list_directory(files, resolved, StepNames::kAny));
  return add_memory(std::move(listing), held, stager, files, resolved, "");
}

Result<Listing> add_memory(Listing listing, std::span<const SaveInMemory> held,
                           const std::shared_ptr<rpc::Channel>& stager, FileSystem& files,
                           const Path& directory, std::string_view attempt) {
  if (held.empty()) {
    return listing;
  }
  STOKER_ASSIGN(const std::string id, read_directory_id(files, directory));
  STOKER_ASSIGN(const std::string owner, read_owner(files, directory));
  const uint64_t latest_of_others = latest_change(listing, attempt);
  const bool is_overtaken = !owner.empty() && owner != attempt && latest_of_others != 0 &&
                            latest_of_others == latest_change(listing);
  for (const SaveInMemory& save : held) {
    // A save that is only in memory counts if it was made for this very directory, by a job that
    // has not lost the directory to another since. The job's own saves have no directory id if its
    // object store has been away since it started.
    const bool is_for_here = save.directory_id == id;
    const bool may_be_staged =
        save.step.save.attempt == attempt
            ? (is_for_here && !is_overtaken) || save.directory_id.empty()
            : is_for_here && (owner.empty() || save.step.save.attempt == owner);
    merge(save, may_be_staged, listing.steps);
  }
  for (Step& step : listing.steps) {
    step.stager = stager;
  }
  sort_newest_first(listing);
  return listing;
}

Result<std::optional<Step>> find_step(const Stack& stack, FileSystem& files, const Path& path) {
  STOKER_ASSIGN(const Path resolved, canonical_path(path));
  STOKER_ASSIGN(const std::vector<SaveInMemory> held,
                list_in_memory(reach_running_stager(stack).get(), resolved));
  STOKER_ASSIGN(std::optional<Step> step, find_stored_step(files, resolved));
  if (step) {
    step->in_memory = std::ranges::any_of(
        held, [&](const SaveInMemory& save) { return save.step.save.same_save(step->save); });
  }
  return step;
}

}  // namespace stoker::checkpoint
