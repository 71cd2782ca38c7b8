#include "services/contracts/checkpoint/control_files.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <fstream>

#include "common/json.h"
#include "common/process/process_watch.h"
#include "common/text.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/read_retry.h"

namespace stoker::checkpoint {
namespace {

constexpr Bytes kMaxControlFileSize = mebibytes(1);
constexpr Duration kLongestTerm = 10min;
/// A lease that is dated this far in the past lapses at once, without a wait for its term. This is
/// more than any two hosts' clocks should differ by. If they do differ by more, a live holder loses
/// the directory and is told so, and nothing is overwritten.
constexpr Duration kLongDead = 5min;

Duration since_epoch() { return SystemClock().wall().time_since_epoch(); }

Result<std::optional<std::string>> read_if_there(FileSystem& files, const Path& directory,
                                                 std::string_view name) {
  const Result<std::string> text = with_retries(
      [&] { return read_file(files, directory / kControlName / name, kMaxControlFileSize); });
  if (!text) {
    return text.error().code == Code::kNotFound ? Result<std::optional<std::string>>(std::nullopt)
                                                : text.error();
  }
  return std::string(trim(*text));
}

/// Names this boot and this process's pid namespace, or is empty if they cannot be read.
std::string own_pid_space() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code unknown;
  const Path space = std::filesystem::read_symlink("/proc/self/ns/pid", unknown);
  return boot.empty() || unknown ? "" : fmt::format("{} {}", boot, space);
}

bool has_ended_on_this_host(const Lease& lease) {
  if (lease.pid <= 0 || lease.pid_space.empty() || lease.pid_space != own_pid_space()) {
    return false;
  }
  const Result<Fd> process = watch_process(lease.pid);
  return process ? wait_readable(process->get(), Deadline::after({}))
                 : process.error().code == Code::kNotFound;
}

}  // namespace

Result<std::string> read_directory_id(FileSystem& files, const Path& directory) {
  STOKER_ASSIGN(const auto id, read_if_there(files, directory, kIdName));
  return id.value_or("");
}

Result<std::string> read_owner(FileSystem& files, const Path& directory) {
  STOKER_ASSIGN(const auto owner, read_if_there(files, directory, kOwnerName));
  return owner.value_or("");
}

Result<std::vector<Rewind>> read_rewinds(FileSystem& files, const Path& directory) {
  STOKER_ASSIGN(const auto text, read_if_there(files, directory, kRewindsName));
  Result<std::vector<Rewind>> rewinds = text ? decode_rewinds(*text) : std::vector<Rewind>();
  if (!rewinds) {
    return fail(rewinds.error().code,
                "{}: {}; without it the newest step cannot be told, so remove it and rewind again",
                directory / kControlName / kRewindsName, rewinds.error().message);
  }
  return rewinds;
}

Lease Lease::of_this_process(Duration term, bool is_finishing) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  ::gethostname(host.data(), HOST_NAME_MAX);
  return {is_finishing, term,       static_cast<uint64_t>(since_epoch().count()),
          host.data(),  ::getpid(), own_pid_space()};
}

Lease Lease::decode(std::string_view text) try {
  const auto json = nlohmann::json::parse(text);
  return {json.at("finishing"),
          std::clamp<Duration>(Duration(json.at("term").get<int64_t>()), 1ms, kLongestTerm),
          json.at("written_at"),
          json.at("host"),
          json.at("pid"),
          json.at("pid_space")};
} catch (const nlohmann::json::exception&) {
  return {};
}

std::string Lease::encode() const {
  const nlohmann::json json = {{"finishing", is_finishing},
                               {"term", term.count()},
                               {"written_at", written_at},
                               {"host", host},
                               {"pid", pid},
                               {"pid_space", pid_space}};
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

bool Lease::is_of_this_process() const { return pid == ::getpid() && pid_space == own_pid_space(); }

std::string Lease::holder() const {
  return pid == 0 ? "an unknown stager"
                  : fmt::format("the stager with process id {} on {}", pid, printable(host));
}

Result<std::vector<LeaseWatch::Observation>> LeaseWatch::observe() {
  // A lease changes its name when its job ends. If one vanishes between the listing and the read,
  // list again, so as not to miss it under its new name.
  for (;;) {
    std::vector<Observation> observations;
    const auto names = with_retries([&] { return files_.list(directory_ / kControlName); });
    if (!names) {
      return names.error().code == Code::kNotFound ? Result<std::vector<Observation>>(observations)
                                                   : names.error();
    }
    bool one_went = false;
    for (const std::string& name : *names) {
      if (!name.ends_with(kLeaseSuffix) || name.starts_with(attempt_) ||
          (!predecessor_.empty() && name.starts_with(predecessor_))) {
        continue;
      }
      STOKER_ASSIGN(const auto text, read_if_there(files_, directory_, name));
      if (text) {
        const Lease lease = Lease::decode(*text);
        observations.push_back(
            {directory_ / kControlName / name, lease, judge(name, *text, lease)});
      } else if (gone_.insert(name).second) {
        one_went = true;
      }
    }
    if (!one_went) {
      return observations;
    }
  }
}

LeaseWatch::Verdict LeaseWatch::judge(const std::string& name, const std::string& text,
                                      const Lease& lease) {
  const Instant now = SystemClock().now();
  History& history = history_.try_emplace(name, text, now, now).first->second;
  if (std::exchange(history.text, text) != text) {
    history.changed = now;
  }
  const bool was_renewed = history.changed != history.first_seen;
  const bool is_ancient = lease.written_at != 0 && !was_renewed &&
                          Duration(lease.written_at) < since_epoch() - lease.term - kLongDead;
  if (now - history.changed >= lease.term || is_ancient || has_ended_on_this_host(lease)) {
    return Verdict::kLapsed;
  }
  // A job that has only just died keeps its lease until its stager notices, so one renewal at the
  // very start of the watch does not prove that the job is live.
  return was_renewed && now - history.first_seen >= lease.term / 8 ? Verdict::kLive
                                                                   : Verdict::kUndecided;
}

void LeaseWatch::pause(const Lease& lease) { std::this_thread::sleep_for(lease.term / 128); }

}  // namespace stoker::checkpoint
