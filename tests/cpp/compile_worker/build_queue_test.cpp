#include "compile_worker/queue/build_queue.h"

#include <gtest/gtest.h>

namespace stoker::compile {
namespace {

using Order = std::vector<std::uint64_t>;

/// The order in which one worker would run everything, or many workers start it.
Order drain(JobQueue& queue, bool one_at_a_time) {
  Order order;
  while (const auto id = queue.pop()) {
    order.push_back(static_cast<std::uint64_t>(*id));
    if (one_at_a_time) {
      queue.remove(*id);
    }
  }
  return order;
}

TEST(JobQueue, HigherPrioritiesGoFirstAndCanBeInherited) {
  JobQueue queue;
  queue.push(JobId{1}, {}, BuildPriority::kLow);
  queue.push(JobId{2}, {}, BuildPriority::kNormal);
  queue.push(JobId{3}, {}, BuildPriority::kLow);
  queue.push(JobId{4}, {}, BuildPriority::kHigh);
  queue.raise(JobId{3}, BuildPriority::kHigh);
  queue.raise(JobId{4}, BuildPriority::kLow);
  EXPECT_EQ(drain(queue, true), (Order{3, 4, 2, 1}));
}

TEST(JobQueue, OnlyAJobThatFitsIsTakenAndOnePutBackKeepsItsPlace) {
  JobQueue queue;
  queue.push(JobId{1}, {}, BuildPriority::kHigh);
  queue.push(JobId{2}, {}, BuildPriority::kNormal);
  queue.push(JobId{3}, {}, BuildPriority::kNormal);
  EXPECT_EQ(queue.pop([](JobId) { return false; }), std::nullopt);
  EXPECT_EQ(queue.pop([](JobId id) { return id != JobId{1}; }), JobId{2});
  queue.put_back(JobId{2});
  EXPECT_EQ(drain(queue, true), (Order{1, 2, 3}));
}

TEST(JobQueue, ClientsTakeTurns) {
  JobQueue queue;
  for (std::uint64_t id = 1; id <= 6; ++id) {
    queue.push(JobId{id}, {1, id <= 4 ? "flood" : "late"}, BuildPriority::kNormal);
  }
  EXPECT_EQ(drain(queue, true), (Order{1, 5, 2, 6, 3, 4}));
}

TEST(JobQueue, AUserGainsNothingByHavingManyClients) {
  JobQueue queue;
  for (std::uint64_t id = 1; id <= 6; ++id) {
    queue.push(JobId{id}, id <= 4 ? Owner{1, std::to_string(id)} : Owner{2, ""},
               BuildPriority::kNormal);
  }
  EXPECT_EQ(drain(queue, false), (Order{1, 5, 2, 6, 3, 4}));
}

}  // namespace
}  // namespace stoker::compile
