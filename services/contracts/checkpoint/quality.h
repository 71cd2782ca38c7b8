#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <variant>

#include "common/bytes.h"
#include "common/result.h"

namespace stoker::checkpoint {

using Metric = std::variant<bool, int64_t, double, std::string>;
using Metrics = std::map<std::string, Metric>;

/// Says which of two steps is the better one.
struct Ranking {
  std::string metric;
  bool prefers_high = false;
};

/// What a job says of a step as it saves it.
struct Quality {
  /// The most that one rank may say, as JSON.
  static constexpr Bytes kMaxSize = kibibytes(64);

  Metrics metrics = {};
  /// How the job ranks its steps, so that a reader need not be told.
  std::optional<Ranking> ranking = {};

  /// Returns a number that is lower for a better step. There is none if the metric is missing, is
  /// not a number, or is NaN.
  [[nodiscard]] std::optional<double> score(const Ranking& by) const;
};

/// Adds the fields `metrics` and `ranking` to a JSON object, unless they would be empty.
void add_quality(const Quality& quality, nlohmann::json& document);
/// Reads those fields. It throws the JSON library's exceptions if they are malformed.
Quality quality_in(const nlohmann::json& document);

/// The same fields as a text of their own, for messages. That is empty for an empty quality. Both
/// fail with `InvalidArgument` if it is larger than `kMaxSize`.
Result<std::string> encode_quality(const Quality& quality);
Result<Quality> decode_quality(std::string_view text);

}  // namespace stoker::checkpoint
