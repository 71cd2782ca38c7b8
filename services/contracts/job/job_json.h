#pragma once

#include "common/json.h"
#include "services/contracts/job/job_totals.h"

/// The JSON that stored records and `--json` have in common.
namespace stoker::job {

using OrderedJson = nlohmann::ordered_json;

template <class Value>
OrderedJson value_or_null(const std::optional<Value>& value) {
  return value ? OrderedJson(*value) : OrderedJson();
}

/// Returns the seconds since 1970.
inline double timestamp_of(WallTime time) { return to_seconds(time.time_since_epoch()); }

OrderedJson json_of(const TimeSpent& seconds);
/// Gives an attempt as the closing report of `stoker run` does.
OrderedJson json_of(const AttemptRecord& attempt);
OrderedJson json_of(const AttemptTotals& totals);

/// Returns one line of text, in which bytes that are not UTF-8 have been replaced.
std::string json_line(const OrderedJson& json);

}  // namespace stoker::job
