#include "compile_worker/queue/build_queue.h"

#include <gtest/gtest.h>

namespace stoker::compile {
namespace {

using Order = std::vector<std::uint64_t>;

/// Returns the order in which builds start. With `one_at_a_time`, each ends before the next starts.
Order drain(BuildQueue& queue, bool one_at_a_time) {
  Order order;
  while (const auto id = queue.pop()) {
    order.push_back(static_cast<std::uint64_t>(*id));
    if (one_at_a_time) {
      queue.remove(*id);
    }
  }
  return order;
}

TEST(BuildQueue, HigherPrioritiesGoFirstAndCanBeInherited) {
  BuildQueue queue;
  queue.push(BuildId{1}, {}, BuildPriority::kLow);
  queue.push(BuildId{2}, {}, BuildPriority::kNormal);
  queue.push(BuildId{3}, {}, BuildPriority::kLow);
  queue.push(BuildId{4}, {}, BuildPriority::kHigh);
  queue.raise(BuildId{3}, BuildPriority::kHigh);
  queue.raise(BuildId{4}, BuildPriority::kLow);
  EXPECT_EQ(drain(queue, true), (Order{3, 4, 2, 1}));
}

TEST(BuildQueue, OnlyABuildThatFitsIsTakenAndOnePutBackKeepsItsPlace) {
  BuildQueue queue;
  queue.push(BuildId{1}, {}, BuildPriority::kHigh);
  queue.push(BuildId{2}, {}, BuildPriority::kNormal);
  queue.push(BuildId{3}, {}, BuildPriority::kNormal);
  EXPECT_EQ(queue.pop([](BuildId) { return false; }), std::nullopt);
  EXPECT_EQ(queue.pop([](BuildId id) { return id != BuildId{1}; }), BuildId{2});
  queue.put_back(BuildId{2});
  EXPECT_EQ(drain(queue, true), (Order{1, 2, 3}));
}

TEST(BuildQueue, ClientsTakeTurns) {
  BuildQueue queue;
  for (std::uint64_t id = 1; id <= 6; ++id) {
    queue.push(BuildId{id}, {1, id <= 4 ? "flood" : "late"}, BuildPriority::kNormal);
  }
  EXPECT_EQ(drain(queue, true), (Order{1, 5, 2, 6, 3, 4}));
}

TEST(BuildQueue, AUserGainsNothingByHavingManyClients) {
  BuildQueue queue;
  for (std::uint64_t id = 1; id <= 6; ++id) {
    queue.push(BuildId{id}, id <= 4 ? BuildOwner{1, std::to_string(id)} : BuildOwner{2, ""},
               BuildPriority::kNormal);
  }
  EXPECT_EQ(drain(queue, false), (Order{1, 5, 2, 6, 3, 4}));
}

}  // namespace
}  // namespace stoker::compile
