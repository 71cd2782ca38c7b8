// Fails each change that a save makes to storage, and cuts the power before each.

#include <algorithm>
#include <atomic>
#include <fstream>
#include <map>
#include <set>

#include "checkpoint_stager/sharing/split.h"
#include "services/client/checkpoint/snapshot.h"
#include "services/contracts/checkpoint/file_names.h"
#include "tests/cpp/checkpoint_stager/job.h"
#include "tests/cpp/support/disk/simulated_disk.h"
#include "tests/cpp/support/disk/turn.h"

namespace stoker::checkpoint {
namespace {

using testing::SimulatedDisk;

constexpr std::string_view kDirectory = "runs/gpt2/seed-1";
constexpr std::string_view kUsersFile = "notes.txt";
constexpr int64_t kStep = 5;
constexpr float kOld = 1;
constexpr float kNew = 2;
/// Enough floats to be worth a file of their own.
constexpr int64_t kMany = (kLeastShared + kibibytes(16)).count / sizeof(float);

/// A save of `kNew` as `kStep`, after saves of `kOld`.
struct Scenario {
  std::string name;
  std::vector<int64_t> earlier = {};
  std::vector<int64_t> pruned = {};
  uint32_t ranks = 1;
  uint32_t nodes = 1;
  bool has_users_file = false;  ///< In the first step, which then cannot be renamed away.
  bool stands_alone = false;    ///< Saved to a path, as the adapters do.
  OtherTensors others = {};     ///< With any, the save is split into several files.

  [[nodiscard]] bool has(int64_t step) const { return std::ranges::count(earlier, step) != 0; }
  [[nodiscard]] bool prunes(int64_t step) const { return std::ranges::count(pruned, step) != 0; }
  friend std::ostream& operator<<(std::ostream& out, const Scenario& scenario) {
    return out << scenario.name;
  }
};

/// The one value of all elements. Between an overwrite's two renames, and while a step is pruned,
/// `.metadata` need not be the manifest's.
Result<float> read_whole(const Step& step, bool is_at_rest) {
  STOKER_ASSIGN(const auto snapshot, Snapshot::open(local_file_system(), step, std::nullopt));
  for (const Error& problem : snapshot->verify([](Bytes) {})) {
    if (is_at_rest || problem.message.find(kMetadataName) == std::string::npos) {
      return problem;
    }
  }
  std::vector<float> data(kElements);
  STOKER_TRY(snapshot->read({{{"w", reinterpret_cast<std::byte*>(data.data())}}}, 0));
  if (std::ranges::count(data, data[0]) != kElements) {
    return fail(Code::kCorrupt, "{} mixes two saves", step.path);
  }
  if (const auto frozen = snapshot->contents().find("frozen", 0); !frozen.empty()) {
    std::vector<float> kept(element_count(snapshot->contents().item(frozen[0]).shape));
    STOKER_TRY(snapshot->read({{{"frozen", reinterpret_cast<std::byte*>(kept.data())}}}, 0));
    if (std::ranges::count(kept, OtherTensors::kFrozen) != std::ssize(kept)) {
      return fail(Code::kCorrupt, "{} has lost its frozen tensor", step.path);
    }
  }
  return data[0];
}

/// Stock DCP takes any `.metadata` as a commit, so every file that it names must be whole.
Status check_for_stock(const Path& step, const Scenario& scenario) {
  const auto metadata = read_file(local_file_system(), step / kMetadataName, mebibytes(1));
  if (!metadata) {
    return {};
  }
  std::set<std::string> names;
  for (size_t end = 0; (end = metadata->find(kDataSuffix, end)) != std::string::npos;) {
    end += kDataSuffix.size();
    // A pickled string comes after its length, which for a short one ends in a zero byte.
    const size_t start = metadata->rfind('\0', end - 1) + 1;
    names.insert(metadata->substr(start, end - start));
  }
  std::map<uint32_t, uint64_t> bytes_by_rank;
  for (const std::string& name : names) {
    STOKER_ASSIGN(const FileInfo file, local_file_system().info(step / name));
    bytes_by_rank[parse_part_file_name(name).value_or(PartFileName()).rank] += file.size.count;
  }
  const uint64_t floats =
      kElements / scenario.ranks + scenario.others.frozen + scenario.others.trained;
  for (const auto& [rank, bytes] : bytes_by_rank) {
    if (bytes <= floats * sizeof(float)) {
      return fail(Code::kCorrupt, "rank {}'s files in {} are too short for stock DCP", rank, step);
    }
  }
  return bytes_by_rank.size() == scenario.ranks
             ? Status()
             : fail(Code::kCorrupt, "{} offers stock DCP too little", step);
}

Status check_image(const Scenario& scenario, const Path& directory, bool acknowledged) {
  STOKER_ASSIGN(const Listing listing,
                list_directory(local_file_system(), directory, StepNames::kOwn));
  std::map<int64_t, float> offered;
  for (const Step& step : listing.steps) {
    const int64_t number = step.save.step;
    STOKER_TRY(check_for_stock(step.path, scenario));
    if (step.status != StepStatus::kIncomplete) {
      const bool is_overwritten = number == kStep && scenario.has(kStep) && !acknowledged;
      STOKER_ASSIGN(offered[number], read_whole(step, !is_overwritten && !scenario.prunes(number)));
      if (offered[number] != kOld && (number != kStep || offered[number] != kNew)) {
        return fail(Code::kCorrupt, "{} holds {}", step.path, offered[number]);
      }
    }
  }
  const bool has_new = offered.contains(kStep) && offered[kStep] == kNew;
  if (acknowledged && !has_new) {
    return fail(Code::kNotFound, "the acknowledged save is lost");
  }
  for (const int64_t step : scenario.earlier) {
    if (!offered.contains(step) && !(has_new && scenario.prunes(step))) {
      return fail(Code::kNotFound, "step {} is lost", step);
    }
  }
  return {};
}

class PowerCut : public ::testing::TestWithParam<Scenario> {
 protected:
  struct Run {
    SimulatedDisk::Outcome outcome;
    bool acknowledged = false;
    std::string fault;
  };

  std::vector<Rank> start(const Path& directory) const {
    const Scenario& scenario = GetParam();
    WriterOptions options{
        .directory = scenario.stands_alone ? std::nullopt : std::optional(directory),
        .attempt = new_attempt(),
        .world_size = scenario.ranks,
        .keep = scenario.pruned.empty() ? 0 : scenario.earlier.size()};
    std::vector<Rank> ranks;
    for (; options.rank < scenario.ranks; ++options.rank) {
      ranks.emplace_back(nodes_.at(options.rank % scenario.nodes), options, kElements,
                         scenario.others);
    }
    return ranks;
  }

  /// Those that could be begun.
  static std::vector<std::shared_ptr<Save>> fill(const std::vector<Rank>& ranks,
                                                 const Path& directory, int64_t step, float value) {
    const Path path = GetParam().stands_alone ? directory / step_directory_name(step) : Path();
    std::vector<std::shared_ptr<Save>> saves;
    for (const Rank& rank : ranks) {
      if (auto save = rank.fill(step, value, true, path)) {
        saves.push_back(*std::move(save));
      }
    }
    return saves;
  }

  /// On how many ranks it became durable.
  static size_t finish(const std::vector<std::shared_ptr<Save>>& saves) {
    for (const auto& save : saves) {
      must(save->seal());
    }
    return std::ranges::count_if(saves, [](const auto& save) {
      const Status saved = wait(save);
      EXPECT_TRUE(saved || saved.error().code != Code::kTimeout) << saved.error().message;
      return saved.ok();
    });
  }

  void await_writes(const Path& directory) const {
    for (const Node& node : nodes_) {
      must(await_queued_writes(node.stack(), directory));
    }
  }

  Run run(SimulatedDisk::Trial trial) const {
    const Scenario& scenario = GetParam();
    std::vector<std::shared_ptr<Save>> saves;
    std::atomic<bool> has_begun = false;
    SimulatedDisk disk({nodes_[0].stack().home, nodes_[1].stack().home});
    const Path directory = disk.root() / kDirectory;
    const std::vector<Rank> ranks = start(directory);
    for (const int64_t step : scenario.earlier) {
      EXPECT_EQ(finish(fill(ranks, directory, step, kOld)), ranks.size());
    }
    await_writes(directory);
    const Path users_file = directory / "step-1" / kUsersFile;
    if (scenario.has_users_file) {
      std::ofstream(users_file) << "the best so far";
    }

    // The stager is asked at each cut, so an answer that comes too early is caught in the act.
    trial.is_acknowledged = [&] {
      return has_begun && std::ranges::any_of(saves, [](const auto& save) {
               return save->state() != SaveState::kFilling && save->done() &&
                      save->state() == SaveState::kDurable;
             });
    };
    disk.begin(trial);
    saves = fill(ranks, directory, kStep, kNew);
    has_begun = true;
    Run run{.acknowledged = finish(saves) > 0};
    await_writes(directory);
    run.outcome = disk.end();
    const auto judge = [&](const Path& root, bool acknowledged) {
      const Status sound = check_image(scenario, root / kDirectory, acknowledged);
      return sound ? "" : sound.error().message;
    };
    run.fault = first_fault(run.outcome, judge);
    EXPECT_EQ(std::filesystem::exists(users_file), scenario.has_users_file);

    if (run.outcome.failed.empty()) {
      EXPECT_TRUE(run.acknowledged);
      const Path saved = directory / step_directory_name(kStep);
      EXPECT_EQ(must(read_manifest(local_file_system(), saved)).has_split_parts,
                scenario.others.frozen != 0);
      for (const int64_t step : scenario.pruned) {
        EXPECT_FALSE(read_manifest(local_file_system(), directory / step_directory_name(step)));
      }
    } else if (run.fault.empty()) {
      // Whatever the failure left, saving again works and is durable.
      disk.begin({.is_acknowledged = [] { return true; }});
      EXPECT_EQ(finish(fill(ranks, directory, kStep, kNew)), ranks.size()) << run.outcome.failed;
      await_writes(directory);
      SimulatedDisk::Outcome again = disk.end();
      again.failed = run.outcome.failed + " in the save before";
      run.fault = first_fault(again, judge);
    }
    for (const Rank& rank : ranks) {
      (void)rank->close(Ending::kFinished);
    }
    await_writes(directory);
    return run;
  }

  std::array<Node, 2> nodes_;
};

INSTANTIATE_TEST_SUITE_P(
    Saves, PowerCut,
    ::testing::Values(
        Scenario{.name = "First"}, Scenario{.name = "ToAPath", .stands_alone = true},
        Scenario{.name = "OverAStep", .earlier = {1, kStep}},
        Scenario{.name = "TwoRanks", .earlier = {1}, .ranks = 2},
        Scenario{.name = "TwoNodes", .earlier = {1}, .pruned = {1}, .ranks = 2, .nodes = 2},
        Scenario{.name = "Pruning", .earlier = {1, 2}, .pruned = {1}},
        Scenario{
            .name = "PruningAroundAFile", .earlier = {1}, .pruned = {1}, .has_users_file = true},
        Scenario{
            .name = "SharingWithAPrunedStep", .earlier = {1}, .pruned = {1}, .others = {kMany}},
        Scenario{.name = "SharingOverAStep", .earlier = {kStep}, .others = {kMany}},
        Scenario{.name = "SettingFrozenTensorsApart",
                 .earlier = {1},
                 .pruned = {1},
                 .others = {kMany, kMany + 1}}),
    ::testing::PrintToStringParamName());

TEST_P(PowerCut, AtAnyPointKeepsWhatWasAcknowledgedAndOffersNothingTorn) {
  const Run cut = run({.cut_before_each_change = true});
  EXPECT_EQ(cut.fault, "");
  EXPECT_GT(cut.outcome.changes.size(), 20);
  fmt::print("{} changes, {} images\n", cut.outcome.changes.size(), cut.outcome.images.size());
}

TEST_P(PowerCut, AfterAnyOneChangeFailedLosesNothingAndTheNextSaveWorks) {
  int refused = 0;
  for (int change = 1;; ++change) {
    const Run failed = run({.failing = change});
    ASSERT_EQ(failed.fault, "");
    if (failed.outcome.failed.empty()) {
      break;
    }
    refused += failed.acknowledged ? 0 : 1;
  }
  EXPECT_GT(refused, 10);
}

TEST_P(PowerCut, OnADiskThatIgnoresSyncsIsSeenToLoseData) {
  for (const std::string_view ignored : {testing::kSyncFile, testing::kSyncDirectory}) {
    EXPECT_NE(run({.ignored = ignored}).fault, "") << ignored;
  }
}

}  // namespace
}  // namespace stoker::checkpoint
