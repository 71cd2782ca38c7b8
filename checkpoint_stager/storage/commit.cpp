#include "checkpoint_stager/storage/commit.h"

#include <algorithm>

#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/read_retry.h"
#include "services/contracts/checkpoint/step_policy.h"

namespace stoker::checkpoint {
namespace {

using enum CommitStatus::State;

CommitStatus stopped(CommitStatus::State state, Error error) {
  return {.state = state, .refusal = {std::move(error)}};
}

/// Syncs a commit that another stager made, which may have died before it could sync.
CommitStatus confirm(const Destination& destination, CommitStatus::State state) {
  const Status synced = destination.store().sync_commit(destination.path());
  return synced || synced.error().code == Code::kNotFound ? CommitStatus{state}
                                                          : stopped(kUncertain, synced.error());
}

/// Returns the save that is committed in the folder now. A damaged manifest counts as none.
Result<std::optional<SaveInfo>> committed_save(const Destination& destination) {
  const Result<Manifest> manifest = read_manifest(destination.store().files(), destination.path());
  if (manifest) {
    return manifest->save;
  }
  return is_damage(manifest.error()) ? Result<std::optional<SaveInfo>>(std::nullopt)
                                     : manifest.error();
}

Result<std::vector<uint32_t>> missing_ranks(const Destination& destination, const SaveInfo& save) {
  const auto names =
      with_retries([&] { return destination.store().files().list(destination.path()); });
  if (!names && names.error().code != Code::kNotFound) {
    return names.error();
  }
  std::vector<uint32_t> missing;
  for (uint32_t rank = 0; rank < save.world_size; ++rank) {
    if (!names || !std::ranges::binary_search(*names, part_file_name(save, rank, kIndexSuffix))) {
      missing.push_back(rank);
    }
  }
  return missing;
}

/// Whether this save or a later one of its attempt is committed. This explains why a part has
/// vanished: another stager removes a live attempt's part only if its step was committed and has
/// been overwritten or pruned since, and a later save is then there to show it.
bool has_commit_since(const Destination& destination, const SaveInfo& save) {
  const auto is_later = [&](const SaveInfo& other) {
    return other.attempt == save.attempt && other.sequence >= save.sequence;
  };
  StepStore& store = destination.store();
  if (!destination.claim()) {
    const auto committed = committed_save(destination);
    return committed && *committed && is_later(**committed);
  }
  const Result<Listing> listing =
      list_directory(store.files(), store.path(), StepNames::kOwn,
                     ListingScope::recent(ListingScope::Depth::kManifests));
  return listing && std::ranges::any_of(listing->steps, [&](const Step& step) {
           return step.status == StepStatus::kCommitted && is_later(step.save);
         });
}

/// What a commit needs to know of the directory.
struct CommitOptions {
  uint64_t not_before = 0;  ///< The earliest `saved_at` that the manifest may have.
  bool is_step = true;
};

/// Gives the save in `from` a folder of its own, in which it is a committed step like any other.
Status copy_step(StepStore& store, const Path& from, const Path& to, const PartName& by,
                 const Manifest& manifest) {
  STOKER_ASSIGN(const Contents contents, Contents::read(store.files(), from, manifest.save));
  for (const Part& part : contents.parts()) {
    for (const DataFile& file : part.files) {
      STOKER_TRY(store.copy_file(from, to, part_file_name(part.save, part.rank, file.suffix), by));
    }
    STOKER_TRY(store.copy_file(from, to, part_file_name(part.save, part.rank, kIndexSuffix), by));
  }
  // Make the metadata again, since the old folder's may have been replaced by now.
  StepDescription step = StepDescriber().describe(contents);
  step.manifest.save = manifest.save;
  step.manifest.nans = manifest.nans;
  const std::optional<PublishError> failure =
      store.publish(to, {manifest.save, by.rank, by.author}, step);
  return failure ? failure->error : Status();
}

/// The same for a step that stock DCP wrote. Its metadata goes last, since that makes it a step.
Status copy_stock_step(StepStore& store, const Path& from, const Path& to, const PartName& by) {
  STOKER_ASSIGN(const std::vector<std::string> names, store.files().list(from));
  for (const auto is_wanted : {is_stock_data_name, is_stock_metadata_name}) {
    for (const std::string& name : names) {
      STOKER_TRY(is_wanted(name) ? store.copy_file(from, to, name, by) : Status());
    }
  }
  return store.sync_commit(to);
}

/// Copies the save in `folder` aside if the one that is about to replace it adds NaNs, since it may
/// be the last step without them. Pruning removes the copy once that is no longer so.
Status keep_save_before_nans(StepStore& store, const Path& folder, const PartName& by,
                             const NanSummary& nans) {
  STOKER_ASSIGN(const std::optional<Step> old, find_stored_step(store.files(), folder));
  const bool is_stock = old && old->status == StepStatus::kForeign;
  const bool is_ours = old && old->status == StepStatus::kCommitted && !old->is_known_damaged;
  if (!(is_stock || is_ours) || !adds_nans(old->nans, nans)) {
    return {};
  }
  // A stock step has no attempt of its own, so its folder is named for the save that replaces it.
  const Status copied =
      is_stock ? copy_stock_step(store, folder, store.path() / before_nans_name(by.save), by)
               : copy_step(store, folder, store.path() / before_nans_name(old->save), by,
                           {.save = old->save, .nans = old->nans});
  // The old save's files are gone if another stager has already copied it and then replaced it,
  // which is no failure.
  return copied || is_damage(copied.error()) ? Status() : copied;
}

/// Returns what it means for a commit that the save's indexes could not be read or joined.
CommitStatus undescribed(const Error& error) {
  const bool ranks_disagree = error.code == Code::kInvalidArgument;
  return stopped(ranks_disagree ? kRefused : kFailed, error);
}

/// Stores DCP's metadata and the manifest.
CommitStatus publish(StepStore& store, const Path& folder, const PartName& by, StepDescription step,
                     const CommitOptions& options) {
  Manifest& manifest = step.manifest;
  manifest.save.saved_at = std::max(manifest.save.saved_at, options.not_before);
  manifest.nans.is_known = options.is_step;
  if (const Status unsettled =
          options.is_step ? unsettle(store.files(), store.path(), by.save.step) : Status();
      !unsettled) {
    return stopped(kFailed, unsettled.error());
  }
  if (options.is_step && !manifest.nans.keys.empty()) {
    if (const Status kept = keep_save_before_nans(store, folder, by, manifest.nans); !kept) {
      return stopped(
          kFailed,
          within("cannot keep the earlier save of that step, which has fewer NaNs", kept.error()));
    }
  }
  if (const std::optional<PublishError> failure = store.publish(folder, by, step)) {
    return stopped(failure->changed_nothing ? kFailed : kUncertain, failure->error);
  }
  return {kCommittedNow};
}

/// Whether what a folder has committed is this save, or a later one of its attempt.
bool is_at_least(const std::optional<SaveInfo>& existing, const SaveInfo& save) {
  return existing && existing->attempt == save.attempt && existing->sequence >= save.sequence;
}

/// Reads what the folder has committed into `existing`. Returns where the save stands, if that
/// tells.
std::optional<CommitStatus> check_folder(const Destination& destination, const SaveInfo& save,
                                         std::optional<SaveInfo>& existing) {
  const Result<std::optional<SaveInfo>> found = committed_save(destination);
  if (!found) {
    return stopped(kUncertain, found.error());
  }
  existing = *found;
  if (is_at_least(existing, save)) {
    return confirm(destination, existing->same_save(save) ? kCommitted : kSuperseded);
  }
  return std::nullopt;
}

/// Returns where the save stands if the job may not commit it over `existing`.
std::optional<CommitStatus> check_right(const Destination& destination, const SaveInfo& save,
                                        const std::optional<SaveInfo>& existing) {
  if (const Status allowed = destination.check_may_commit(); !allowed) {
    const Code code = allowed.error().code;
    return stopped(code == Code::kNotFound || code == Code::kAlreadyExists ? kRefused : kUncertain,
                   allowed.error());
  }
  const std::shared_ptr<Claim> claim = destination.claim();
  if (claim && existing && existing->attempt != save.attempt &&
      existing->saved_at > claim->retention().seen_until) {
    return stopped(kRefused, fail(Code::kAlreadyExists,
                                  "another job has saved that step since this one last looked"));
  }
  return std::nullopt;
}

CommitStatus commit(const Destination& destination, const PartName& part,
                    std::optional<SaveInfo> existing, StepDescriber& describer) {
  if (std::optional<CommitStatus> status = check_right(destination, part.save, existing)) {
    return *std::move(status);
  }
  StepStore& store = destination.store();
  Result<StepDescription> step = describer.describe(store.files(), destination.path(), part.save);
  // Many ranks' indexes take long to read, and another stager or job may have gone on meanwhile.
  if (part.save.world_size > 1) {
    std::optional<CommitStatus> status = check_folder(destination, part.save, existing);
    status = status ? status : check_right(destination, part.save, existing);
    if (status) {
      return *std::move(status);
    }
  }
  if (!step) {
    return undescribed(step.error());
  }
  CommitOptions options{.is_step = false};
  if (const std::shared_ptr<Claim> claim = destination.claim()) {
    // The step must count as newer than all that the job has seen. Its client normally sees to
    // that, but one that began during an outage did not know the times of the steps that were
    // there.
    options = {.not_before = claim->retention().seen_until + part.save.sequence};
  }
  CommitStatus status = publish(store, destination.path(), part, *std::move(step), options);
  status.replaced = existing;
  return status;
}

/// Waits until it is this stager's turn to commit a whole save, or another has ended the save.
CommitStatus commit_in_turn(const Destination& destination, const PartName& part, CommitRole role) {
  FileSystem& files = destination.store().files();
  const auto is_needless = [&] {
    const Result<std::optional<SaveInfo>> found = committed_save(destination);
    return !found || is_at_least(*found, part.save);
  };
  const CommitTurn turn(files, destination.notice_folder(), part, *role.turn, is_needless);
  role.turn.reset();
  CommitStatus status = try_commit(destination, part, role);
  if (status.state >= kFailed && status.refusal.error.code != Code::kOutage) {
    post_resignation(files, destination.notice_folder(), part);
  }
  return status;
}

/// Whether, as far as a few small reads can tell, the save is only waiting for another stager.
bool is_on_course(const Destination& destination, const PartName& part) {
  FileSystem& files = destination.store().files();
  return !has_bad_news(files, destination.notice_folder(), part.save) &&
         files.info(destination.path() / part_file_name(part.save, part.rank, kIndexSuffix));
}

/// If a file was not found because the whole directory has gone, returns that plainer error.
Error explain(const Destination& destination, const Error& error) {
  const Status there = error.code == Code::kNotFound ? destination.check_may_write() : Status();
  return there ? error : there.error();
}

}  // namespace

Result<WriteTotals> write_part(const Destination& destination, const PartName& part,
                               const PartSource& source, bool may_share) {
  STOKER_TRY(destination.check_may_write());
  StepStore& store = destination.store();
  const Path path = destination.path();
  const auto* image = std::get_if<std::shared_ptr<const Image>>(&source);
  const WriteTotals whole{std::visit([](const auto& bytes) { return bytes->size(); }, source)};
  Result<WriteTotals> written = [&]() -> Result<WriteTotals> {
    if (const auto* file = destination.as<FileDestination>()) {
      STOKER_TRY(file->store->write_file(path, part.save, source));
      return whole;
    }
    if (store.files().open(path / part_file_name(part.save, part.rank, kIndexSuffix),
                           OpenMode::kRead, Caching::kBuffered)) {
      return WriteTotals();
    }
    if (const auto claim = destination.claim(); claim && may_share && image != nullptr) {
      return write_sharing(store, path, part, *image, claim->history());
    }
    STOKER_TRY(store.write_part(path, part, source));
    return whole;
  }();
  return written ? written : explain(destination, written.error());
}

CommitStatus try_commit(const Destination& destination, const PartName& part,
                        const CommitRole& role) {
  const SaveInfo& save = part.save;
  std::optional<SaveInfo> existing;
  if (std::optional<CommitStatus> status = check_folder(destination, save, existing)) {
    return *std::move(status);
  }
  if (!role.looks_for_parts && is_on_course(destination, part)) {
    return {kWaiting};
  }
  Result<std::vector<uint32_t>> missing = missing_ranks(destination, save);
  if (!missing) {
    return stopped(kUncertain, missing.error());
  }
  if (missing->empty() && role.may_commit && role.turn) {
    return commit_in_turn(destination, part, role);
  }
  if (missing->empty() && role.may_commit) {
    StepDescriber unshared;
    CommitStatus status =
        commit(destination, part, existing, role.describer != nullptr ? *role.describer : unshared);
    const bool lost_a_race =
        status.refusal.error.code == Code::kNotFound && has_commit_since(destination, save);
    return lost_a_race ? CommitStatus{kCommitted} : status;
  }
  if (!missing->empty()) {
    if (std::optional<Refusal> refusal =
            find_refusal(destination.store().files(), destination.notice_folder(), save)) {
      return {.state = kRefused, .refusal = *std::move(refusal)};
    }
  }
  if (!std::ranges::binary_search(*missing, part.rank)) {
    return {kWaiting, *std::move(missing)};
  }
  if (has_commit_since(destination, save)) {
    return {kCommitted};
  }
  return stopped(kUncertain,
                 explain(destination, fail(Code::kNotFound, "rank {}'s part is not in {}",
                                           part.rank, destination.path())));
}

Status commit_written_steps(StepStore& store, const Listing& listing) {
  for (const Step& step : listing.steps) {
    if (step.status == StepStatus::kWritten && !step.is_link) {
      Result<StepDescription> described =
          StepDescriber().describe(store.files(), step.path, step.save);
      const CommitStatus status =
          described ? publish(store, step.path, {.save = step.save, .author = Author::kSuccessor},
                              *std::move(described), {})
                    : undescribed(described.error());
      if (status.state != kCommittedNow) {
        return within(fmt::format("cannot finish the commit of {}", step.path),
                      status.refusal.error);
      }
    }
  }
  return {};
}

void discard_part(const Destination& destination, const PartName& part) {
  if (destination.as<FileDestination>() != nullptr) {
    return;
  }
  const Result<std::optional<SaveInfo>> committed = committed_save(destination);
  if (committed && !(*committed && (*committed)->same_save(part.save))) {
    destination.store().discard_part(destination.path(), part);
  }
}

}  // namespace stoker::checkpoint
