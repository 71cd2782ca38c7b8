#include "services/client/checkpoint/listing_wire.h"

#include "common/json.h"

namespace stoker::checkpoint {
namespace {

using Json = nlohmann::json;

Json encode(const std::optional<Error>& error) {
  return error ? Json::array({error->code, error->message}) : Json();
}

std::optional<Error> decode_error(const Json& json) {
  return json.is_null() ? std::nullopt : std::optional(Error{json.at(0), json.at(1)});
}

/// Returns the quality as JSON, with only the metrics that are named.
Json encode_scores(Quality quality, const std::set<std::string>& names) {
  std::erase_if(quality.metrics, [&](const auto& metric) { return !names.contains(metric.first); });
  Json json = Json::object();
  add_quality(quality, json);
  return json;
}

std::set<std::string> ranked_metrics(const Listing& listing,
                                     const std::optional<Ranking>& ranking) {
  std::set<std::string> names;
  if (ranking) {
    names.insert(ranking->metric);
  }
  for (const Step& step : listing.steps) {
    if (const std::optional<Ranking>& own = step.save.quality.ranking) {
      names.insert(own->metric);
    }
  }
  return names;
}

}  // namespace

// MessagePack takes paths that are not UTF-8, which JSON text does not.
std::string encode_listing(const Result<Listing>& listing, const Path& directory,
                           const std::optional<Ranking>& ranking) {
  Json json = {{"error", encode(listing ? std::nullopt : std::optional(listing.error()))},
               {"steps", Json::array()},
               {"rewinds", Json::array()}};
  if (listing) {
    // Of the omitted steps, a restore asks only whether there are any and how old they are.
    if (!listing->omitted.empty()) {
      json["omitted"] = {listing->omitted.back(), listing->settled.newest_at};
    }
    const std::set<std::string> ranked = ranked_metrics(*listing, ranking);
    for (const Step& step : listing->steps) {
      const Path name = step.path == directory ? Path() : step.path.filename();
      json["steps"].push_back({name.native(), step.status, step.save.attempt, step.save.sequence,
                               step.save.step, step.save.saved_at, step.nans.has_diverged,
                               step.modified_at, encode(step.problem), step.save.world_size,
                               step.is_known_damaged, step.is_link,
                               encode_scores(step.save.quality, ranked)});
    }
    for (const Rewind& rewind : listing->rewinds) {
      json["rewinds"].push_back({rewind.step, rewind.at, rewind.attempt});
    }
  }
  std::string bytes;
  Json::to_msgpack(json, bytes);
  return bytes;
}

Result<Listing> decode_listing(std::string_view bytes, const Path& directory) try {
  const Json json = Json::from_msgpack(bytes);
  if (std::optional<Error> error = decode_error(json.at("error"))) {
    return *std::move(error);
  }
  Listing listing;
  if (json.contains("omitted")) {
    listing.omitted.push_back(json.at("omitted").at(0));
    listing.settled.newest_at = json.at("omitted").at(1);
  }
  for (const Json& step : json.at("steps")) {
    const std::string name = step.at(0);
    listing.steps.push_back({.path = name.empty() ? directory : directory / name,
                             .status = step.at(1),
                             .save = {.attempt = step.at(2),
                                      .sequence = step.at(3),
                                      .step = step.at(4),
                                      .world_size = step.at(9),
                                      .saved_at = step.at(5),
                                      .quality = quality_in(step.at(12))},
                             .nans = {.has_diverged = step.at(6)},
                             .problem = decode_error(step.at(8)),
                             .is_link = step.at(11),
                             .is_known_damaged = step.at(10),
                             .modified_at = step.at(7)});
  }
  for (const Json& rewind : json.at("rewinds")) {
    listing.rewinds.push_back({rewind.at(0), rewind.at(1), rewind.at(2)});
  }
  return listing;
} catch (const Json::exception&) {
  return fail(Code::kInvalidArgument,
              "its listing makes no sense; every rank must run one release");
}

}  // namespace stoker::checkpoint
