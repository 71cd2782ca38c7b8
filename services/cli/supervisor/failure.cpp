#include "services/cli/supervisor/failure.h"

#include <algorithm>
#include <csignal>

#include "common/json.h"

namespace stoker::cli {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(HungRank, rank, is_stopped, is_waiting, collectives)

namespace {

/// Returns when the member failed, if it did.
std::optional<Instant> time_of_failure(const Member& member) {
  if (!member.facts.exception.empty()) {
    return job::from_page_time(member.facts.exception_at);
  }
  // Without a status, to have ended with no orderly shutdown is the only evidence.
  const bool has_failed = member.status ? !member.status->success() : !member.facts.is_exiting;
  return has_failed && !member.was_killed_by_us ? member.ended_at : std::nullopt;
}

/// Whether it is a rank, or would have become one: a rank's helpers inherit its variables, but
/// attach after it.
bool stands_for_rank(const Member& member, const Members& members) {
  const auto elder = std::ranges::find_if(members, [&](const Member& each) {
    return each.facts.rank == member.facts.rank &&
           each.ended_at.value_or(Instant::max()) > member.attached_at;
  });
  return member.is_rank() || (member.facts.rank >= 0 && &*elder == &member);
}

}  // namespace

const Member* first_to_fail(const Members& members) {
  // Ranks that had ended before the last one began belong to a round that torchrun restarted.
  Instant last_round{};
  for (const Member& member : members) {
    if (stands_for_rank(member, members) && std::ranges::any_of(members, [&](const Member& each) {
          return each.rank() == member.rank() && each.is_rank() &&
                 each.ended_at.value_or(Instant::max()) <= member.attached_at;
        })) {
      last_round = member.attached_at;
    }
  }
  const Member* first = nullptr;
  const auto order = [&](const Member& member) {
    return std::tuple(!stands_for_rank(member, members), member.facts.lost_peer,
                      *time_of_failure(member));
  };
  for (const Member& member : members) {
    if (time_of_failure(member) && member.ended_at.value_or(Instant::max()) > last_round &&
        (first == nullptr || order(member) < order(*first))) {
      first = &member;
    }
  }
  return first;
}

Failure describe_crash(const Members& members, std::optional<ExitStatus> command, OomWatch& oom) {
  constexpr int kShellSignalBase = 128;
  Failure failure{.at = std::chrono::steady_clock::now(), .status = command};
  const Member* first = first_to_fail(members);
  if (first != nullptr) {
    failure.at = *time_of_failure(*first);
    failure.exception = first->facts.exception;
    failure.lost_peer = first->facts.lost_peer;
    if (stands_for_rank(*first, members) || members.size() == 1) {
      failure.rank = first->rank();
    }
    if (first->status && (failure.rank || !command)) {
      failure.status = first->status;
    } else if (command && command->code > kShellSignalBase && !first->facts.is_exiting) {
      failure.status = ExitStatus{.signal = command->code - kShellSignalBase};
    }
    // The parent in `torch.multiprocessing.spawn` raises its child's exception for it.
    if (failure.exception.empty() && failure.status && failure.status->signal == 0) {
      failure.exception = first->facts.under_torchrun ? "" : members.front().facts.exception;
    }
  } else if (members.size() == 1 && !members.front().is_alive()) {
    failure.rank = members.front().rank();
  }
  const ExitStatus status = failure.status.value_or(ExitStatus{.code = 1});
  failure.cause = status.signal != 0 ? job::Cause::kSignal : job::Cause::kExit;
  failure.ending = status.describe();
  // A DataLoader raises an exception with the second text when one of its workers is killed.
  if ((status.shell_code() == kShellSignalBase + SIGKILL ||
       failure.exception.find("killed by signal: Killed") != std::string::npos) &&
      oom.has_killed_around(failure.at)) {
    failure.cause = job::Cause::kOutOfMemory;
    failure.ending = "an out-of-memory kill";
  }
  return failure;
}

std::optional<int> rank_at_fault(const std::vector<HungRank>& ranks, int world_size) {
  if (ranks.empty()) {
    return std::nullopt;
  }
  const auto standing = [](const HungRank& each) {
    return std::tuple(!each.is_stopped, each.is_waiting, each.collectives);
  };
  const auto [worst, best] = std::ranges::minmax(ranks, {}, standing);
  // Ranks that all wait, beside others that have not been heard from, are probably not at fault.
  const bool are_all_here = std::ssize(ranks) >= world_size;
  const bool stands_out = standing(worst) != standing(best) && (are_all_here || !worst.is_waiting);
  if (!stands_out && !worst.is_stopped && world_size > 1) {
    return std::nullopt;
  }
  return worst.rank;
}

std::string to_news(const Failure& failure) {
  return nlohmann::json{{"cause", static_cast<int>(failure.cause)},
                        {"rank", failure.rank.value_or(-1)},
                        {"ending", failure.ending},
                        {"exception", failure.exception},
                        {"lost_peer", failure.lost_peer},
                        {"needs_cold_start", failure.needs_cold_start},
                        {"hung_ranks", failure.hung_ranks}}
      .dump();
}

std::vector<Failure> from_news(const std::vector<std::string>& lines) {
  std::vector<Failure> failures;
  for (const std::string& line : lines) {
    try {
      const auto news = nlohmann::json::parse(line);
      const int rank = news.at("rank");
      const int cause = std::clamp<int>(news.at("cause"), static_cast<int>(job::Cause::kExit),
                                        static_cast<int>(job::Cause::kHang));
      failures.push_back({.cause = static_cast<job::Cause>(cause),
                          .rank = rank < 0 ? std::nullopt : std::optional(rank),
                          .ending = news.at("ending"),
                          .exception = news.at("exception"),
                          .lost_peer = news.at("lost_peer"),
                          .needs_cold_start = news.value("needs_cold_start", false),
                          .hung_ranks = news.at("hung_ranks")});
    } catch (const nlohmann::json::exception&) {
      continue;  // That node may have another release of Stoker.
    }
  }
  return failures;
}

}  // namespace stoker::cli
