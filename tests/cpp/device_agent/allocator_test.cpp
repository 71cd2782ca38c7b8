#include "device_agent/memory/allocator.h"

#include <random>

#include "services/contracts/device/arena_plan.h"
#include "tests/cpp/support/expect.h"

namespace stoker::agent {
namespace {

using testing::fails;
using testing::must;

/// Counts bytes, and hands out no real memory.
class CountingSource final : public MemorySource {
 public:
  Bytes round_up(Bytes size) const override { return {(size.count + 4095) / 4096 * 4096}; }
  Result<std::shared_ptr<Memory>> reserve(Bytes size) override {
    return std::make_shared<Memory>(Memory{Fd(), size, Charge(budget, size)});
  }

  std::shared_ptr<Budget> budget = std::make_shared<Budget>();
};

class AllocatorTest : public ::testing::Test {
 protected:
  uint64_t allocate(Bytes size, std::string_view label = "") {
    return must(allocator_.allocate(size, label))->handle;
  }

  CountingSource source_;
  SystemClock clock_;
  Allocator allocator_{source_, {.quota = mebibytes(64), .cache_limit = mebibytes(16)}, clock_};
};

TEST_F(AllocatorTest, RandomUseNeverOverlapsAndGivesEverythingBack) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): repeatable
  std::map<std::pair<uint64_t, uint64_t>, Allocator::Buffer> live;
  for (int step = 0; step < 20000; ++step) {
    const auto made = allocator_.allocate({random() % (1U << (random() % 23))}, "");
    if (made) {
      const Allocator::Buffer& buffer = **made;
      const auto [place, fresh] = live.emplace(std::pair(buffer.segment, buffer.offset), buffer);
      ASSERT_TRUE(fresh);
      ASSERT_EQ(buffer.offset % kBufferAlignment, 0);
      ASSERT_LE(buffer.offset + buffer.size.count,
                allocator_.segments().at(buffer.segment).memory->size.count);
      for (auto left = place == live.begin() ? place : std::prev(place); left != std::next(place);
           ++left) {
        if (const auto right = std::next(left);
            right != live.end() && right->second.segment == left->second.segment) {
          ASSERT_LE(left->second.offset + left->second.size.count, right->second.offset);
        }
      }
    }
    ASSERT_LE(source_.budget->used, mebibytes(64));
    while (!live.empty() && random() % 100 < (live.size() > 200 ? 60U : 45U)) {
      const auto victim = std::next(live.begin(), static_cast<long>(random() % live.size()));
      must(allocator_.free(victim->second.handle));
      live.erase(victim);
    }
  }
  for (const auto& [place, buffer] : live) {
    must(allocator_.free(buffer.handle));
  }
  EXPECT_LE(source_.budget->used, mebibytes(16));
  allocator_.empty_cache();
  EXPECT_EQ(source_.budget->used, Bytes{});
  EXPECT_EQ(allocator_.stats().allocated, Bytes{});
  EXPECT_EQ(allocator_.history().records().size(), AllocationHistory::kLength);
}

TEST_F(AllocatorTest, FreedMemoryIsReusedUnderANewHandle) {
  const Allocator::Buffer first = *must(allocator_.allocate(mebibytes(4), ""));
  must(allocator_.free(first.handle));
  EXPECT_EQ(must(allocator_.allocate(mebibytes(4), ""))->segment, first.segment);
  EXPECT_EQ(allocator_.stats().cache_hits, 1);
  EXPECT_TRUE(fails(allocator_.free(first.handle), Code::kInvalidArgument, "has been freed"));
  EXPECT_EQ(allocator_.buffer_count(), 1);
}

TEST_F(AllocatorTest, CacheGivesWayBeforeMemoryRunsOut) {
  must(allocator_.free(allocate(mebibytes(12))));
  allocate(mebibytes(60), "activations");
  EXPECT_EQ(allocator_.take_released().size(), 1);
  EXPECT_TRUE(
      fails(allocator_.allocate(mebibytes(8), ""), Code::kOutOfMemory, "\"activations\" (60"));
  EXPECT_TRUE(fails(allocator_.allocate({~uint64_t{0}}, ""), Code::kOutOfMemory, "quota"));
}

TEST(ArenaPlan, OnlyTemporariesThatAreNeverLiveTogetherOverlap) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): repeatable
  std::vector<Lifetime> lifetimes;
  uint64_t total = 0;
  for (int i = 0; i < 200; ++i) {
    const std::size_t first = random() % 100;
    lifetimes.push_back({1 + random() % 10000, first, first + random() % 10});
    total += lifetimes.back().bytes;
  }
  const ArenaPlan plan = plan_arena(lifetimes);
  EXPECT_LT(plan.bytes, total / 4);
  for (std::size_t a = 0; a < lifetimes.size(); ++a) {
    ASSERT_LE(plan.offsets[a] + lifetimes[a].bytes, plan.bytes);
    for (std::size_t b = 0; b < a; ++b) {
      ASSERT_TRUE(lifetimes[a].last < lifetimes[b].first ||
                  lifetimes[b].last < lifetimes[a].first ||
                  plan.offsets[a] + lifetimes[a].bytes <= plan.offsets[b] ||
                  plan.offsets[b] + lifetimes[b].bytes <= plan.offsets[a]);
    }
  }
}

}  // namespace
}  // namespace stoker::agent
