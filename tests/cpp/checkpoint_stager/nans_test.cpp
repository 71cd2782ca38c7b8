#include "services/contracts/checkpoint/nans.h"

#include <gtest/gtest.h>

#include <limits>

namespace stoker::checkpoint {
namespace {

template <class Float>
void expect_only_nans_found(std::string_view dtype) {
  using Limits = std::numeric_limits<Float>;
  std::vector<Float> values(700, -Limits::infinity());
  values[1] = Limits::infinity();
  values[2] = Limits::max();
  const ByteView bytes = std::as_bytes(std::span(values));
  EXPECT_FALSE(has_nan(*find_dtype(dtype), bytes));
  for (Float& value : values) {
    for (const Float nan : {Limits::quiet_NaN(), -Limits::signaling_NaN()}) {
      value = nan;
      ASSERT_TRUE(has_nan(*find_dtype(dtype), bytes)) << &value - values.data();
    }
    value = 1;
  }
}

TEST(Nans, AreFoundAtAnyPositionAndInfinitiesAreNot) {
  expect_only_nans_found<float>("float32");
  expect_only_nans_found<double>("complex128");
}

TEST(Nans, AreNotLookedForInIntegers) {
  const std::vector<int32_t> all_ones(500, -1);
  EXPECT_FALSE(has_nan(*find_dtype("int32"), std::as_bytes(std::span(all_ones))));
}

TEST(Nans, MakeAStepDivergedOnlyInMostOfOneOptimizersParametersOnAnyRank) {
  const auto part = [](std::initializer_list<std::tuple<const char*, int, bool>> tensors) {
    Part made;
    for (const auto& [key, optimizer, is_nan] : tensors) {
      made.items.push_back(
          {.key = key,
           .optimizer = optimizer < 0 ? std::nullopt : std::optional<uint32_t>(optimizer)});
      made.layout.records.push_back({.has_nan = is_nan});
    }
    return made;
  };
  const Part half = part({{"a", 0, true}, {"b", 0, false}, {"c", 1, false}, {"loss", -1, true}});
  EXPECT_FALSE(summarize_nans(std::array{half, half}).has_diverged);
  EXPECT_EQ(summarize_nans(std::array{half, half}).keys.size(), 2);
  EXPECT_TRUE(summarize_nans(std::array{half, part({{"b", 0, true}})}).has_diverged);
}

}  // namespace
}  // namespace stoker::checkpoint
