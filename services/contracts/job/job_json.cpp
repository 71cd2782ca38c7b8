#include "services/contracts/job/job_json.h"

namespace stoker::job {

OrderedJson json_of(const TimeSpent& seconds) {
  OrderedJson parts;
  for (const TimePart& part : kTimeParts) {
    parts[std::string(part.name)] = seconds.*part.seconds;
  }
  return parts;
}

OrderedJson json_of(const AttemptRecord& attempt) {
  const auto text_or_null = [](const std::string& text) {
    return text.empty() ? OrderedJson() : OrderedJson(text);
  };
  return {{"cause", attempt.cause ? OrderedJson(name_of(*attempt.cause)) : OrderedJson()},
          {"rank", value_or_null(attempt.rank)},
          {"resumed_from", value_or_null(attempt.resumed_from)},
          {"last_step", value_or_null(attempt.last_step)},
          {"seconds_lost", attempt.seconds_lost},
          {"standby", attempt.standby},
          {"seconds", json_of(attempt.seconds)},
          {"ending", text_or_null(attempt.ending)},
          {"exception", text_or_null(attempt.exception)}};
}

OrderedJson json_of(const AttemptTotals& totals) {
  OrderedJson causes;
  for (std::size_t cause = 0; cause < kCauseNames.size(); ++cause) {
    causes[std::string(kCauseNames.at(cause))] = totals.by_cause.at(cause);
  }
  return {{"attempts", totals.attempts},
          {"causes", causes},
          {"last_step", value_or_null(totals.last_step)},
          {"seconds_lost", totals.seconds_lost},
          {"seconds", json_of(totals.seconds)}};
}

std::string json_line(const OrderedJson& json) {
  return json.dump(-1, ' ', false, OrderedJson::error_handler_t::replace) + "\n";
}

}  // namespace stoker::job
