#include "services/contracts/checkpoint/step_policy.h"

#include <fmt/format.h>

#include "tests/cpp/checkpoint_stager/job.h"

namespace stoker::checkpoint {
namespace {

/// A directory's history. Each call happens after the one before.
class History {
 public:
  History& saved(std::initializer_list<int64_t> numbers,
                 const Step& like = {.status = StepStatus::kCommitted}) {
    for (const int64_t number : numbers) {
      Step step = like;
      step.path = fmt::format("/run/step-{}", number);
      ++now_;
      step.save = step.readable() ? SaveInfo{"a", now_, number, 1, now_} : SaveInfo{.step = number};
      step.modified_at = now_;
      listing_.steps.push_back(step);
    }
    return *this;
  }
  /// The last save appears in a second folder too.
  History& copied() {
    Step copy = listing_.steps.back();
    copy.path = "/run/before-nans";
    listing_.steps.push_back(copy);
    return *this;
  }
  History& rewound(int64_t number) {
    listing_.rewinds.push_back({number, ++now_, "a"});
    return *this;
  }

  [[nodiscard]] Listing listing() const {
    Listing sorted = listing_;
    sort_newest_first(sorted);
    return sorted;
  }

  /// The steps in the order tried, with "!" after those that are passed over.
  [[nodiscard]] std::string tried(std::optional<int64_t> wanted = {}) const {
    const auto candidates = steps_to_try("/run", std::array{listing()}, 0, wanted);
    if (!candidates) {
      return std::string(name_of(candidates.error().code));
    }
    std::vector<std::string> names;
    for (const auto& [step, problem] : *candidates) {
      names.push_back(fmt::format("{}{}", step.save.step, problem ? "!" : ""));
    }
    return fmt::to_string(fmt::join(names, " "));
  }

  [[nodiscard]] std::set<int64_t> pruned(Retention policy) const {
    policy.attempt = policy.attempt.empty() ? "a" : policy.attempt;
    std::set<int64_t> numbers;
    for (const Step& step : steps_to_prune(listing(), policy)) {
      numbers.insert(step.save.step);
    }
    return numbers;
  }

 private:
  Listing listing_;
  uint64_t now_ = 0;
};

using Numbers = std::set<int64_t>;

Step with_nans(std::vector<uint32_t> keys, bool has_diverged = false) {
  return {.status = StepStatus::kCommitted, .nans = {std::move(keys), has_diverged}};
}

Step with_problem(StepStatus status, Code code) {
  return {.status = status, .problem = Error{code, "trouble"}};
}

TEST(StepsToTry, FollowTheLineOfHistoryBeforeWhatALowerSaveLeftBehind) {
  EXPECT_EQ(History().saved({10, 20, 30, 11}).tried(), "11 10 30 20");
}

TEST(StepsToTry, LeaveOutWhatARewindAbandonedUnlessItIsAskedFor) {
  History history;
  history.saved({10, 20, 30}).rewound(20);
  EXPECT_EQ(history.tried(), "20 10");
  EXPECT_EQ(history.tried(30), "30");
  EXPECT_EQ(history.saved({25, 40}).tried(), "40 25 20 10");
  EXPECT_EQ(history.rewound(30).tried(), "30 25 20 10");
}

TEST(StepsToTry, NeverStartAfreshWhenOnlyAbandonedStepsAreLeft) {
  EXPECT_EQ(History().saved({20}).rewound(10).tried(), "Corrupt");
}

TEST(StepsToTry, PassOverDivergedStepsButNotStrayNans) {
  History history;
  history.saved({1}).saved({2}, with_nans({7})).saved({3}, with_nans({7, 8}, true));
  EXPECT_EQ(history.tried(), "3! 2 1");
  EXPECT_EQ(history.tried(3), "3");
}

TEST(StepsToTry, FailWhereAStepMightBeGoodAndCannotBeRead) {
  const Step unreadable = with_problem(StepStatus::kUnreadable, Code::kStorageError);
  EXPECT_EQ(History().saved({1}, unreadable).saved({2}).tried(), "StorageError");
  EXPECT_EQ(History().saved({1}, unreadable).saved({2}).tried(2), "2");
  EXPECT_EQ(History()
                .saved({1})
                .saved({2}, with_problem(StepStatus::kDamaged, Code::kUnsupported))
                .tried(),
            "Unsupported");
  EXPECT_EQ(
      History().saved({1}).saved({2}, with_problem(StepStatus::kDamaged, Code::kCorrupt)).tried(),
      "2! 1");
}

TEST(StepsToTry, TakeAStockStepOnlyIfItIsBothHigherAndLater) {
  const Step stock{.status = StepStatus::kForeign};
  EXPECT_EQ(History().saved({100}).saved({500}, stock).tried(), "500 100");
  EXPECT_EQ(History().saved({500}, stock).saved({100}).tried(), "100 500");
  EXPECT_EQ(History().saved({100}).saved({50}, stock).tried(), "InvalidArgument");
  EXPECT_EQ(History().saved({100}).saved({50}, stock).rewound(50).tried(), "50");
}

TEST(StepsToTry, PassOverWhatSomeRankCannotSeeOnEveryRank) {
  const std::array views{History().saved({1, 2}).listing(), History().saved({1}).listing()};
  EXPECT_FALSE(agree_on_storage(views));
  for (const uint32_t rank : {0, 1}) {
    const auto candidates = must(steps_to_try("/run", views, rank, {}));
    ASSERT_EQ(candidates.size(), 2);
    EXPECT_TRUE(fails(Status(*candidates[0].problem), Code::kCorrupt, "rank 1 cannot see"));
    EXPECT_FALSE(candidates[1].problem);
  }
}

TEST(StepsToPrune, AreThoseThatEnoughBetterOnesHaveReplaced) {
  EXPECT_EQ(History().saved({1, 2, 3, 4, 5}).pruned({2, 2}), (Numbers{1, 3}));
  EXPECT_EQ(History().saved({1, 2, 3}).pruned({}), Numbers());
  EXPECT_EQ(History().saved({10, 20, 30}).rewound(10).pruned({2}), Numbers{20});
}

TEST(StepsToPrune, CountNoStepThatCannotBeReliedOn) {
  for (const Step& doubtful :
       {Step{.status = StepStatus::kCommitted, .is_link = true},
        Step{.status = StepStatus::kCommitted, .is_known_damaged = true},
        Step{.status = StepStatus::kStaged}, Step{.status = StepStatus::kWritten},
        Step{.status = StepStatus::kForeign},
        with_problem(StepStatus::kUnreadable, Code::kStorageError)}) {
    EXPECT_EQ(History().saved({1, 2}).saved({3, 4}, doubtful).saved({5}).pruned({2}), Numbers{1})
        << to_string(doubtful.status);
  }
}

TEST(StepsToPrune, NeverIncludeOrCountAStepThatTheJobHasNotSeen) {
  EXPECT_EQ(History().saved({1, 2, 3, 4}).pruned({.keep = 1, .attempt = "b", .seen_until = 2}),
            Numbers{1});
}

TEST(StepsToPrune, CountTwoSavesOfOneStepOnce) {
  EXPECT_EQ(History().saved({1, 2, 3, 3}).pruned({.keep = 2}), Numbers({1}));
}

TEST(StepsToPrune, SpareTheCopyOfASaveThatIsAboutToBeReplaced) {
  EXPECT_EQ(History().saved({1, 2}).copied().pruned({.keep = 1}), Numbers({1}));
}

TEST(StepsToPrune, SpareTheLastStepBeforeEachNanThatLasts) {
  History history;
  history.saved({1, 2}, with_nans({1})).saved({3, 4}, with_nans({1, 2}));
  EXPECT_EQ(history.pruned({1}), (Numbers{1, 3})) << "a placeholder was there from the start";
  history.saved({5, 6}, with_nans({1, 2, 3}, true));
  EXPECT_EQ(history.pruned({1}), (Numbers{1, 3, 5}));
  EXPECT_EQ(history.saved({7}, with_nans({1})).pruned({1}), (Numbers{1, 2, 3, 4, 5, 6}));
}

TEST(StepsToPrune, SpareTheLastStepWithNoNansThoughEachKeyHasRecoveredSince) {
  EXPECT_EQ(
      History().saved({1, 2}).saved({3}, with_nans({1})).saved({4}, with_nans({2})).pruned({1}),
      Numbers{1});
}

}  // namespace
}  // namespace stoker::checkpoint
