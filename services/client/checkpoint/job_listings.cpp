#include "services/client/checkpoint/job_listings.h"

#include <algorithm>

#include "services/client/checkpoint/catalog.h"
#include "services/client/checkpoint/listing_wire.h"
#include "services/contracts/checkpoint/step_policy.h"
#include "services/object_store/storage.h"

namespace stoker::checkpoint {
namespace {

constexpr int kMostDisagreements = 50;

/// An interrupted rank leaves at once, and its hooks tell the others.
template <class T>
bool is_interrupted(const Result<T>& result) {
  return !result && result.error().code == Code::kCancelled;
}

/// Whether this rank finds the newest committed step of another rank's listing where that says.
bool sees_newest_step(const Listing& listing) {
  const auto newest = std::ranges::find(listing.steps, StepStatus::kCommitted, &Step::status);
  if (newest == listing.steps.end()) {
    return false;
  }
  const Result<Manifest> manifest = read_manifest(s3::process_storage(), newest->path);
  return manifest && manifest->save.same_save(newest->save);
}

}  // namespace

std::string JobLister::encode(const Result<Listing>& listing) const {
  return encode_listing(listing, *options().directory, options().ranking);
}

Status JobLister::on_all_ranks(const Status& own) const {
  STOKER_TRY(share(own ? Result<Listing>(Listing()) : own.error(), encode(Listing())));
  return {};
}

Result<JobListings> JobLister::list(const ListingScope& scope, bool finishes_commit) {
  for (int tries = 1;; ++tries) {
    STOKER_ASSIGN(JobListings listings, list_once(scope, finishes_commit && tries == 1));
    if (tries == kMostDisagreements || agree_on_storage(listings.distinct)) {
      return listings;
    }
    list_separately();
  }
}

Result<JobListings> JobLister::list_once(const ListingScope& scope, bool finishes_commit) const {
  const Path& directory = *options().directory;
  const std::shared_ptr<rpc::Channel> stager = writer_.stager_for_restore();
  const Result<std::vector<SaveInMemory>> held = list_in_memory(stager.get(), directory);
  // Storage must be listed after every node's memory.
  STOKER_TRY(on_all_ranks(held ? Status() : held.error()));
  const bool leads = options().rank == 0 || lists_separately_;
  Result<Listing> own = leads ? list_storage(scope, finishes_commit) : Listing();
  std::string common;
  if (options().world_size > 1 && !lists_separately_ && !is_interrupted(own)) {
    STOKER_ASSIGN(std::vector<std::string> texts, hooks_.gather(leads ? encode(own) : ""));
    common = std::move(texts.front());
  }
  if (!leads) {
    own = decode_listing(common, directory);
    if (own && !sees_newest_step(*own)) {
      own = list_storage(scope, false);
    }
  }
  if (own) {
    own = add_memory(*std::move(own), *held, stager, s3::process_storage(), directory,
                     options().attempt);
  }
  return share(std::move(own), common);
}

Result<Listing> JobLister::list_storage(const ListingScope& scope, bool finishes_commit) const {
  const Path& directory = *options().directory;
  STOKER_ASSIGN(Listing listing,
                list_directory(s3::process_storage(), directory, StepNames::kAny, scope));
  if (!finishes_commit || lists_separately_ || listing.steps.empty() ||
      listing.steps[0].status != StepStatus::kWritten || listing.steps[0].path == directory) {
    return listing;
  }
  writer_.finish_commits();
  return list_storage(scope, false);
}

Result<JobListings> JobLister::share(Result<Listing> own, const std::string& common) const {
  if (options().world_size == 1 || is_interrupted(own)) {
    STOKER_ASSIGN(Listing listing, std::move(own));
    return JobListings{{std::move(listing)}};
  }
  const std::string encoded = encode(own);
  const std::string own_text = encoded == common ? "" : encoded;
  STOKER_ASSIGN(const std::vector<std::string> texts, hooks_.gather(own_text));
  JobListings listings;
  std::set<std::string_view> known;
  for (uint32_t rank = 0; rank < texts.size(); ++rank) {
    const std::string& text = texts[rank];
    if (!known.insert(text).second) {
      continue;
    }
    Result<Listing> listing =
        text == own_text ? own : decode_listing(text.empty() ? common : text, *options().directory);
    if (!listing) {
      return within(fmt::format("on rank {}", rank), listing.error());
    }
    if (text == own_text) {
      listings.own = static_cast<uint32_t>(listings.distinct.size());
    }
    listing->rank = rank;
    listings.distinct.push_back(*std::move(listing));
  }
  return listings;
}

}  // namespace stoker::checkpoint
