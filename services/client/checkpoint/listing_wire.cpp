#include "services/client/checkpoint/listing_wire.h"

#include <nlohmann/json.hpp>

namespace stoker::checkpoint {
namespace {

using Json = nlohmann::json;

Json encode(const std::optional<Error>& error) {
  return error ? Json::array({error->code, error->message}) : Json();
}

std::optional<Error> decode_error(const Json& json) {
  return json.is_null() ? std::nullopt : std::optional(Error{json.at(0), json.at(1)});
}

}  // namespace

// MessagePack takes paths that are not UTF-8, which JSON text does not.
std::string encode_listing(const Result<Listing>& listing) {
  Json json = {{"error", encode(listing ? std::nullopt : std::optional(listing.error()))},
               {"steps", Json::array()},
               {"rewinds", Json::array()}};
  if (listing) {
    for (const Step& step : listing->steps) {
      json["steps"].push_back({step.path.native(), step.status, step.save.attempt,
                               step.save.sequence, step.save.step, step.save.saved_at,
                               step.nans.has_diverged, step.modified_at, encode(step.problem)});
    }
    for (const Rewind& rewind : listing->rewinds) {
      json["rewinds"].push_back({rewind.step, rewind.at, rewind.attempt});
    }
  }
  std::string bytes;
  Json::to_msgpack(json, bytes);
  return bytes;
}

Result<Listing> decode_listing(std::string_view bytes) try {
  const Json json = Json::from_msgpack(bytes);
  if (std::optional<Error> error = decode_error(json.at("error"))) {
    return *std::move(error);
  }
  Listing listing;
  for (const Json& step : json.at("steps")) {
    listing.steps.push_back({.path = step.at(0).get<std::string>(),
                             .status = step.at(1),
                             .save = {.attempt = step.at(2),
                                      .sequence = step.at(3),
                                      .step = step.at(4),
                                      .saved_at = step.at(5)},
                             .nans = {.has_diverged = step.at(6)},
                             .problem = decode_error(step.at(8)),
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
