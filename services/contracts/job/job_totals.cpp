#include "services/contracts/job/job_totals.h"

namespace stoker::job {

void AttemptTotals::add(std::span<const AttemptRecord> later) {
  attempts += later.size();
  for (const AttemptRecord& attempt : later) {
    if (attempt.cause) {
      ++by_cause.at(static_cast<std::size_t>(*attempt.cause));
    }
    for (const TimePart& part : kTimeParts) {
      seconds.*part.seconds += attempt.seconds.*part.seconds;
    }
    seconds_lost += attempt.seconds_lost;
    if (attempt.last_step) {
      last_step = attempt.last_step;
    }
  }
}

std::uint64_t AttemptTotals::failures() const {
  std::uint64_t count = 0;
  for (std::size_t cause = 0; cause < by_cause.size(); ++cause) {
    count += is_failure(static_cast<Cause>(cause)) ? by_cause.at(cause) : 0;
  }
  return count;
}

std::optional<double> AttemptTotals::goodput() const {
  if (!last_step || seconds.total() <= 0) {
    return std::nullopt;
  }
  return seconds.training / seconds.total();
}

}  // namespace stoker::job
