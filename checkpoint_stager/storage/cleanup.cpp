#include "checkpoint_stager/storage/cleanup.h"

#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/settled_steps.h"

namespace stoker::checkpoint {
namespace {

/// Returns the steps to prune. None goes in favour of a step that `listing` left unopened, whose
/// files a user may have deleted. If one would, every step is opened.
Result<std::vector<Step>> choose_steps_to_prune(StepStore& store, Listing listing,
                                                const Retention& policy) {
  std::vector<Step> chosen = steps_to_prune(listing, policy);
  listing.omitted.clear();
  if (steps_to_prune(listing, policy).size() == chosen.size()) {
    return chosen;
  }
  STOKER_ASSIGN(listing, list_directory(store.files(), store.path(), StepNames::kOwn,
                                        {ListingScope::Depth::kFolders}));
  return steps_to_prune(listing, policy);
}

}  // namespace

Status remove_replaced(const Destination& destination, const SaveInfo& committed,
                       const std::optional<SaveInfo>& replaced, bool is_live) {
  StepStore& store = destination.store();
  STOKER_TRY(remove_matching(store.files(), destination.path(), [&](const std::string& name) {
    const std::optional<PartFileName> part = parse_part_file_name(name);
    if (!part) {
      return is_stock_data_name(name) || (is_stock_metadata_name(name) && name != kMetadataName);
    }
    if (part->attempt == committed.attempt) {
      return part->sequence < committed.sequence;
    }
    return is_live || (replaced && part->of(*replaced));
  }));
  if (!destination.claim() || store.has_outages()) {
    return {};
  }
  const Step link{.path = store.path() / replaced_link_name(committed.step)};
  const Result<FileInfo> info = store.files().info(link.path);
  if (!info || !info->is_link) {
    return {};
  }
  // The link may lead to the last step without NaNs, in which case pruning decides when it goes.
  STOKER_ASSIGN(const Manifest now, read_manifest(store.files(), destination.path()));
  return now.nans.keys.empty() ? store.remove_step(link) : Status();
}

Result<Listing> prune(Claim& claim) {
  const Retention policy = claim.retention();
  StepStore& store = claim.store();
  STOKER_ASSIGN(Listing listing, list_directory(store.files(), store.path(), StepNames::kOwn,
                                                scope_for_pruning(policy)));
  STOKER_ASSIGN(const std::vector<Step> chosen, choose_steps_to_prune(store, listing, policy));
  Status outcome;
  for (const Step& step : chosen) {
    STOKER_TRY(claim.check_may_commit());
    // `NotFound` means that another node of the job has pruned it first.
    if (Status gone = store.remove_step(step); !gone && gone.error().code != Code::kNotFound) {
      outcome = std::move(gone);
    }
  }
  STOKER_TRY(outcome);
  return listing;
}

Status settle(Claim& claim, std::optional<Listing> listing) {
  const Retention policy = claim.retention();
  StepStore& store = claim.store();
  if (!listing) {
    STOKER_ASSIGN(listing, list_directory(store.files(), store.path(), StepNames::kOwn,
                                          scope_for_pruning(policy)));
  }
  const std::optional<SettledSteps> settled = steps_to_settle(*listing, policy);
  if (!settled) {
    return {};
  }
  STOKER_TRY(claim.check_may_commit());
  return write_settled_steps(store.files(), store.path(), *settled);
}

Status remove_incomplete(Claim& claim) {
  StepStore& store = claim.store();
  STOKER_ASSIGN(const Listing listing, list_directory(store.files(), store.path(), StepNames::kOwn,
                                                      ListingScope::recent()));
  for (const Step& step : listing.steps) {
    // An incomplete step with a `problem` was whole once, and stock DCP may still read it.
    if (step.status != StepStatus::kIncomplete || step.problem || step.is_link) {
      continue;
    }
    STOKER_TRY(claim.check_may_commit());
    STOKER_TRY(remove_matching(store.files(), step.path, [&](const std::string& name) {
      const std::optional<PartFileName> part = parse_part_file_name(name);
      return part && part->attempt != claim.writer().attempt;
    }));
    STOKER_TRY(store.files().remove_if_empty(step.path));
  }
  return {};
}

}  // namespace stoker::checkpoint
