#include "services/cli/supervisor/hang_report.h"

#include <algorithm>
#include <csignal>
#include <fstream>

#include "common/text.h"
#include "services/contracts/job/job_socket.h"

namespace stoker::cli {
namespace {

constexpr std::ptrdiff_t kHangsKept = 20;

std::string stacks_of(const Member& rank) {
  return rank.is_alive() && rank.facts.stack_file >= 0
             ? read_proc(rank.pid, fmt::format("fd/{}", rank.facts.stack_file))
             : "";
}

/// Picks the training thread out of what `faulthandler` wrote, and puts its innermost call last.
std::string training_stack(const std::string& stacks, std::uint64_t thread) {
  const std::size_t heading = stacks.rfind(fmt::format("hread 0x{:016x}", thread));
  if (heading == std::string::npos) {
    return "    (no Python stack)\n";
  }
  const auto lines = split(std::string_view(stacks).substr(heading), '\n');
  std::string stack;
  for (std::size_t i = 1; i < lines.size() && lines[i].starts_with("  "); ++i) {
    stack.insert(0, fmt::format("  {}\n", printable(lines[i])));
  }
  return stack;
}

/// Returns a text such as "rank 3" or "ranks 0-2, 5".
std::string name_ranks(const std::set<int>& ranks) {
  std::string text;
  for (const int rank : ranks) {
    if (!ranks.contains(rank - 1)) {
      text += fmt::format("{}{}", text.empty() ? "" : ", ", rank);
    } else if (!ranks.contains(rank + 1)) {
      text += fmt::format("-{}", rank);
    }
  }
  return (ranks.size() == 1 ? "rank " : "ranks ") + text;
}

}  // namespace

Path make_hang_folder(const Path& parent, const std::string& name) {
  FileSystem& files = local_file_system();
  // The name begins with the time, so that the listing is in order of age.
  const auto now = std::chrono::system_clock::now().time_since_epoch() / 1s;
  Path folder = parent / fmt::format("{}-{}", now, name);
  (void)files.make_directories(folder);
  if (const auto names = files.list(parent)) {
    for (std::ptrdiff_t i = 0; i < std::ssize(*names) - kHangsKept; ++i) {
      (void)files.remove(parent / (*names)[i]);
    }
  }
  return folder;
}

std::string collect_stacks(JobProcesses& processes, const std::vector<Member*>& ranks,
                           const Path& folder, bool is_doomed) {
  std::vector<Member*> asked;
  std::vector<Member*> stopped;
  for (Member* rank : ranks) {
    rank->facts.wrote_stacks = rank->facts.finished_report = false;
    if (read_process(rank->pid).value_or(ProcessInfo{}).state == 'T') {
      stopped.push_back(rank);
    } else if (rank->facts.stack_file >= 0 &&
               job::send_packet(rank->socket.get(), "report " + folder.native())) {
      asked.push_back(rank);
    }
  }
  const auto have_all = [&](bool Facts::* answer) {
    return [&, answer] {
      return std::ranges::all_of(asked, [&](const Member* rank) { return rank->facts.*answer; });
    };
  };
  processes.wait_until(have_all(&Facts::wrote_stacks), Deadline::after(1500ms));

  // A rank that has not answered is stuck holding Python's lock. A signal needs no lock, but is
  // safe only then, when no thread can be changing its stack.
  std::vector<Member*> silent = is_doomed ? stopped : std::vector<Member*>();
  std::erase_if(asked, [&](Member* rank) {
    if (!rank->facts.wrote_stacks) {
      silent.push_back(rank);
    }
    return !rank->facts.wrote_stacks;
  });
  processes.wait_until(have_all(&Facts::finished_report), Deadline::after(4s));
  for (const Member* rank : silent) {
    const std::size_t size = stacks_of(*rank).size();
    if (signal_if_caught(rank->pid, rank->training_thread(), SIGRTMIN + job::kStackSignalOffset)) {
      ::kill(rank->pid, SIGCONT);
      processes.wait_until([&] { return stacks_of(*rank).size() != size; }, Deadline::after(300ms));
      processes.wait_until([] { return false; }, Deadline::after(20ms));
    }
  }

  std::map<std::string, std::set<int>> ranks_by_stack;
  for (const Member* rank : ranks) {
    const std::string stacks = stacks_of(*rank);
    std::ofstream(folder / fmt::format("stacks-{}.txt", rank->rank())) << stacks;
    ranks_by_stack[training_stack(stacks, rank->facts.python_thread)].insert(rank->rank());
  }
  // The rarest stack is the likeliest cause, so it comes last, where the reader's eye is.
  std::vector<std::pair<std::string, std::set<int>>> groups(ranks_by_stack.begin(),
                                                            ranks_by_stack.end());
  std::ranges::sort(groups, {}, [](const auto& group) {
    return std::pair(-std::ssize(group.second), *group.second.begin());
  });
  std::string text;
  for (const auto& [stack, group] : groups) {
    text += fmt::format("  {}:\n{}", name_ranks(group), stack);
  }
  const bool has_recorder = std::ranges::any_of(ranks, [&](const Member* rank) {
    return local_file_system().info(folder / fmt::format("rank_{}", rank->rank())).ok();
  });
  return text + fmt::format("stoker: every thread's stack{} saved in {}\n",
                            has_recorder ? " and the flight recorder are" : " is",
                            printable(folder.native()));
}

}  // namespace stoker::cli
