#include "services/contracts/job/stored_job.h"

#include <algorithm>
#include <ranges>

#include "services/contracts/job/job_json.h"

namespace stoker::job {
namespace {

constexpr std::string_view kPublicFormat = "stoker-job";
constexpr std::string_view kPrivateFormat = "stoker-job-private";
constexpr int kRecordVersion = 1;

// JSON can take six bytes for one. With these bounds a file still fits `kLargestRecordFile`.
constexpr std::size_t kLongestName = 128;
constexpr std::size_t kLongestText = 1024;
constexpr std::size_t kLongestCommand = 16384;

/// No time or duration is larger, so that sums and differences of them cannot overflow.
constexpr double kMostSeconds = 8e9;

// Reading uses the unordered type, which takes no quadratic time on an object with many keys.
using ParsedJson = nlohmann::json;

struct BadValue : std::runtime_error {
  using std::runtime_error::runtime_error;
};

std::vector<std::string> bounded_command(const std::vector<std::string>& command) {
  std::vector<std::string> kept;
  std::size_t room = kLongestCommand;
  for (const std::string& word : command) {
    if (word.size() >= room) {
      kept.push_back(word.substr(0, room) + "...");
      break;
    }
    kept.push_back(word);
    room -= word.size() + 1;
  }
  return kept;
}

template <class Value>
std::optional<Value> read_optional(const ParsedJson& value) {
  return value.is_null() ? std::nullopt : std::optional(value.get<Value>());
}

std::string read_text(const ParsedJson& value) {
  return read_optional<std::string>(value).value_or("");
}

double read_seconds(const ParsedJson& value) {
  return std::clamp(value.get<double>(), 0.0, kMostSeconds);
}

WallTime read_time(const ParsedJson& value) { return WallTime(from_seconds(read_seconds(value))); }

TimeSpent read_time_spent(const ParsedJson& parts) {
  TimeSpent seconds;
  for (const TimePart& part : kTimeParts) {
    seconds.*part.seconds = read_seconds(parts.at(std::string(part.name)));
  }
  return seconds;
}

std::optional<Cause> read_cause(const ParsedJson& value) {
  if (value.is_null()) {
    return std::nullopt;
  }
  const auto* found = std::ranges::find(kCauseNames, value.get<std::string>());
  if (found == kCauseNames.end()) {
    throw BadValue("a cause is unknown");
  }
  return static_cast<Cause>(found - kCauseNames.begin());
}

AttemptRecord read_attempt(const ParsedJson& json) {
  return {.began = read_time(json.at("began")),
          .cause = read_cause(json.at("cause")),
          .rank = read_optional<int>(json.at("rank")),
          .ending = read_text(json.at("ending")),
          .exception = {},
          .resumed_from = read_optional<std::int64_t>(json.at("resumed_from")),
          .last_step = read_optional<std::int64_t>(json.at("last_step")),
          .standby = json.at("standby").get<bool>(),
          .seconds = read_time_spent(json.at("seconds")),
          .seconds_lost = read_seconds(json.at("seconds_lost"))};
}

AttemptTotals read_totals(const ParsedJson& json) {
  AttemptTotals totals{.attempts = read_optional<std::uint32_t>(json.at("attempts")).value_or(0),
                       .seconds = read_time_spent(json.at("seconds")),
                       .seconds_lost = read_seconds(json.at("seconds_lost")),
                       .last_step = read_optional<std::int64_t>(json.at("last_step"))};
  for (std::size_t cause = 0; cause < kCauseNames.size(); ++cause) {
    const ParsedJson& count = json.at("causes").at(std::string(kCauseNames.at(cause)));
    totals.by_cause.at(cause) = read_optional<std::uint32_t>(count).value_or(0);
  }
  return totals;
}

/// Parses a file, checks its format and version, and has `read` take what it needs.
template <class Read>
Status read_record_file(std::string_view text, std::string_view format, const Read& read) {
  try {
    const ParsedJson json = ParsedJson::parse(text);
    if (read_text(json.at("format")) != format) {
      throw BadValue("it has another format");
    }
    if (read_optional<std::int64_t>(json.at("version")) != kRecordVersion) {
      return fail(Code::kUnsupported, "it is from a later release of Stoker");
    }
    read(json);
    return {};
  } catch (const ParsedJson::exception&) {
    return fail(Code::kCorrupt, "it is damaged");
  } catch (const BadValue& problem) {
    return fail(Code::kCorrupt, "it is damaged: {}", problem.what());
  }
}

}  // namespace

std::string_view name_of(JobState state) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"running", "hung", "finished", "failed", "stopped", "killed"});
  return kNames.at(static_cast<std::size_t>(state));
}

AttemptTotals StoredJob::totals() const {
  AttemptTotals all = earlier;
  all.add(record.attempts);
  return all;
}

JobState StoredJob::state() const {
  if (is_live) {
    return record.is_hung ? JobState::kHung : JobState::kRunning;
  }
  if (!record.exit_status) {
    return JobState::kKilled;
  }
  if (!record.attempts.empty() && record.attempts.back().cause == Cause::kStopped) {
    return JobState::kStopped;
  }
  return *record.exit_status == 0 ? JobState::kFinished : JobState::kFailed;
}

const AttemptRecord* StoredJob::last_failure() const {
  for (const AttemptRecord& attempt : std::views::reverse(record.attempts)) {
    if (attempt.cause && is_failure(*attempt.cause)) {
      return &attempt;
    }
  }
  return nullptr;
}

std::string bounded_name(std::string_view name) {
  // The JSON library does the replacing, which can make the text longer.
  auto valid = ParsedJson::parse(json_line(name.substr(0, kLongestName))).get<std::string>();
  std::size_t size = std::min(valid.size(), kLongestName);
  // A byte of the form 10xxxxxx continues a character, so the text cannot be cut before it.
  while ((static_cast<unsigned char>(valid[size]) & 0xc0U) == 0x80U) {
    --size;
  }
  valid.resize(size);
  return valid;
}

std::string encode_public(const StoredJob& job) {
  const JobRecord& record = job.record;
  OrderedJson attempts = OrderedJson::array();
  for (const AttemptRecord& attempt : record.attempts) {
    OrderedJson& json = attempts.emplace_back(json_of(attempt));
    json.erase("exception");
    json["ending"] = attempt.ending.substr(0, kLongestText);
    json["began"] = timestamp_of(attempt.began);
  }
  return json_line(
      {{"format", kPublicFormat},
       {"version", kRecordVersion},
       {"id", record.id},
       {"name", bounded_name(record.name)},
       {"pid", record.pid},
       {"began", timestamp_of(record.began)},
       {"updated_at", timestamp_of(job.updated_at)},
       {"last_step_at",
        record.last_step_at ? OrderedJson(timestamp_of(*record.last_step_at)) : OrderedJson()},
       {"is_hung", record.is_hung},
       {"exit_status", value_or_null(record.exit_status)},
       {"gave_up", record.gave_up.substr(0, kLongestText)},
       {"earlier", json_of(job.earlier)},
       {"attempts", std::move(attempts)}});
}

std::string encode_private(const StoredJob& job) {
  OrderedJson exceptions = OrderedJson::object();
  for (std::uint64_t number = job.earlier.attempts; const auto& attempt : job.record.attempts) {
    ++number;
    if (!attempt.exception.empty()) {
      exceptions[std::to_string(number)] = attempt.exception.substr(0, kLongestText);
    }
  }
  return json_line({{"format", kPrivateFormat},
                    {"version", kRecordVersion},
                    {"command", bounded_command(job.record.command)},
                    {"exceptions", std::move(exceptions)}});
}

Result<StoredJob> decode_public(std::string_view text) {
  StoredJob job;
  STOKER_TRY(read_record_file(text, kPublicFormat, [&job](const ParsedJson& json) {
    JobRecord& record = job.record;
    record.id = read_text(json.at("id"));
    record.name = bounded_name(read_text(json.at("name")));
    record.pid = read_optional<pid_t>(json.at("pid")).value_or(0);
    record.began = read_time(json.at("began"));
    job.updated_at = read_time(json.at("updated_at"));
    if (const ParsedJson& at = json.at("last_step_at"); !at.is_null()) {
      record.last_step_at = read_time(at);
    }
    record.is_hung = json.at("is_hung").get<bool>();
    record.exit_status = read_optional<int>(json.at("exit_status"));
    record.gave_up = read_text(json.at("gave_up"));
    job.earlier = read_totals(json.at("earlier"));
    const auto& attempts = json.at("attempts").get_ref<const ParsedJson::array_t&>();
    if (attempts.size() > kMostAttemptsKept) {
      throw BadValue("it has too many attempts");
    }
    std::ranges::transform(attempts, std::back_inserter(record.attempts), read_attempt);
  }));
  return job;
}

Status decode_private(std::string_view text, StoredJob& job) {
  JobRecord record = job.record;
  STOKER_TRY(read_record_file(text, kPrivateFormat, [&](const ParsedJson& json) {
    record.command = json.at("command").get<std::vector<std::string>>();
    for (std::uint64_t number = job.earlier.attempts; AttemptRecord & attempt : record.attempts) {
      attempt.exception = json.at("exceptions").value(std::to_string(++number), "");
    }
  }));
  job.record = std::move(record);
  job.has_private_text = true;
  return {};
}

}  // namespace stoker::job
