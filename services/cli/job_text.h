#pragma once

#include <string>

#include "services/contracts/job/job_totals.h"

/// The words in which the closing report, `stoker jobs` and `stoker top` speak of a job. A job's
/// own text is escaped in all of them.
namespace stoker::cli {

/// A part that is shorter than this would be printed as 0.0 s, and is left out.
inline constexpr double kShortestSeconds = 0.05;

/// Formats seconds as "0.4 s", "64.1 s", "12.5 min" or "3.2 h".
std::string seconds_text(double seconds);

/// Says how an attempt that has ended did so, as in "hang in rank 1 after step 57".
std::string cause_text(const job::AttemptRecord& attempt);

/// Says "goodput 93.0%: 15.5 min of training in 16.7 min". It is empty if no step was seen.
std::string goodput_text(const job::AttemptTotals& totals);

/// Lists the parts that took any time, as in "starting 3.1 s, saving 0.4 s".
std::string parts_text(const job::TimeSpent& seconds);

/// Sums up attempts that are not shown, as in "90 earlier attempts (2 exit, 88 hang) lost 1.5 h".
std::string earlier_attempts_text(const job::AttemptTotals& earlier);

}  // namespace stoker::cli
