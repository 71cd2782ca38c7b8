#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <set>

#include "checkpoint_stager/save/staged_save.h"
#include "common/text.h"

namespace stoker::checkpoint {
namespace {

constexpr std::array<std::string_view, 6> kStates = {"held",      "writing", "written",
                                                     "committed", "skipped", "failed"};
constexpr std::array<std::string_view, 8> kEvents = {
    "start write", "finish write", "postpone", "commit", "find committed", "skip", "fail", "retry"};

TEST(StagedSave, HasExactlyTheTransitionsThatTheManualLists) {
  std::set<std::string> documented;
  std::ifstream page(STOKER_INTERNALS_PAGE);
  for (std::string line; std::getline(page, line);) {
    const std::vector<std::string_view> cells = split(line, '|');
    if (cells.size() == 6 && std::ranges::count(kEvents, trim(cells[1])) != 0) {
      for (const std::string_view from : split(cells[2], ',')) {
        documented.insert(fmt::format("{}: {} to {}", trim(cells[1]), trim(from), trim(cells[3])));
      }
    }
  }
  std::set<std::string> allowed;
  for (size_t state = 0; state < kStates.size(); ++state) {
    for (size_t event = 0; event < kEvents.size(); ++event) {
      if (const auto next = StagedSave::next_state(static_cast<StagedSave::State>(state),
                                                   static_cast<StagedSave::Event>(event))) {
        allowed.insert(fmt::format("{}: {} to {}", kEvents.at(event), kStates.at(state),
                                   kStates.at(static_cast<size_t>(*next))));
      }
    }
  }
  EXPECT_EQ(allowed, documented);
}

}  // namespace
}  // namespace stoker::checkpoint
