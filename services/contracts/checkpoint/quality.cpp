#include "services/contracts/checkpoint/quality.h"

#include <fmt/format.h>

#include <cmath>

#include "common/json.h"

namespace stoker::checkpoint {
namespace {

using Json = nlohmann::json;

/// JSON has no NaN or infinity, so those are written as `["nan"]`, `["inf"]` and `["-inf"]`.
Json encode_metric(const Metric& metric) {
  if (const double* number = std::get_if<double>(&metric);
      number != nullptr && !std::isfinite(*number)) {
    return Json::array({std::isnan(*number) ? "nan" : fmt::to_string(*number)});
  }
  return std::visit([](const auto& value) { return Json(value); }, metric);
}

Metric decode_metric(const Json& json) {
  if (json.is_array()) {
    return std::strtod(json.at(0).get_ref<const std::string&>().c_str(), nullptr);
  }
  if (json.is_boolean()) {
    return json.get<bool>();
  }
  if (json.is_number_integer()) {
    return json.get<int64_t>();
  }
  return json.is_string() ? Metric(json.get<std::string>()) : Metric(json.get<double>());
}

Status check_size(std::string_view text) {
  if (text.size() > Quality::kMaxSize.count) {
    return fail(Code::kInvalidArgument, "a step's metrics may take {}, and these take {}",
                Quality::kMaxSize, Bytes{text.size()});
  }
  return {};
}

}  // namespace

std::optional<double> Quality::score(const Ranking& by) const {
  const auto found = metrics.find(by.metric);
  if (found == metrics.end()) {
    return std::nullopt;
  }
  std::optional<double> value;
  if (const auto* whole = std::get_if<int64_t>(&found->second)) {
    value = static_cast<double>(*whole);
  } else if (const auto* real = std::get_if<double>(&found->second);
             real != nullptr && !std::isnan(*real)) {
    value = *real;
  }
  return value && by.prefers_high ? -*value : value;
}

void add_quality(const Quality& quality, Json& document) {
  for (const auto& [name, metric] : quality.metrics) {
    document["metrics"][name] = encode_metric(metric);
  }
  if (quality.ranking) {
    document["ranking"] =
        Json::array({quality.ranking->metric, quality.ranking->prefers_high ? "max" : "min"});
  }
}

Quality quality_in(const Json& document) {
  Quality quality;
  if (const auto metrics = document.find("metrics"); metrics != document.end()) {
    for (const auto& [name, metric] : metrics->get_ref<const Json::object_t&>()) {
      quality.metrics[name] = decode_metric(metric);
    }
  }
  if (const auto ranking = document.find("ranking"); ranking != document.end()) {
    quality.ranking = {ranking->at(0).get<std::string>(), ranking->at(1) == "max"};
  }
  return quality;
}

Result<std::string> encode_quality(const Quality& quality) try {
  Json document;
  add_quality(quality, document);
  std::string text = document.is_null() ? "" : document.dump();
  STOKER_TRY(check_size(text));
  return text;
} catch (const Json::exception&) {
  return fail(Code::kInvalidArgument, "a step's metrics must be UTF-8");
}

Result<Quality> decode_quality(std::string_view text) try {
  STOKER_TRY(check_size(text));
  return text.empty() ? Quality() : quality_in(Json::parse(text));
} catch (const Json::exception&) {
  return fail(Code::kInvalidArgument, "a step's metrics are malformed");
}

}  // namespace stoker::checkpoint
