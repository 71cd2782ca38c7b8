#include <algorithm>
#include <numeric>
#include <random>

#include "services/client/checkpoint/copy.h"
#include "services/contracts/checkpoint/contents.h"
#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/tiling.h"
#include "tests/cpp/support/expect.h"

namespace stoker::checkpoint {
namespace {

using testing::fails;
using testing::must;

class Random {
 public:
  int64_t below(int64_t end) { return static_cast<int64_t>(engine_() % end); }

  Box box_in(const Shape& shape) {
    Box box;
    for (const int64_t size : shape) {
      box.offsets.push_back(below(size));
      box.sizes.push_back(1 + below(size - box.offsets.back()));
    }
    return box;
  }

 private:
  std::mt19937 engine_{7};  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
};

/// Where each element of a box of three dimensions lies in the whole.
std::vector<int32_t> positions(const Box& box, const Shape& shape) {
  std::vector<int32_t> found;
  for (int64_t i = 0; i < static_cast<int64_t>(element_count(box.sizes)); ++i) {
    const int64_t x = box.offsets[0] + (i / box.sizes[2] / box.sizes[1]);
    const int64_t y = box.offsets[1] + (i / box.sizes[2] % box.sizes[1]);
    const int64_t z = box.offsets[2] + (i % box.sizes[2]);
    found.push_back(static_cast<int32_t>((((x * shape[1]) + y) * shape[2]) + z));
  }
  return found;
}

Part part_with(std::vector<Item> items) {
  const auto plan = must(Plan::make(std::move(items)));
  ImageSink measure;
  const Layout layout = plan->walk({std::vector<uint64_t>(plan->value_count(), 9), 2}, measure);
  return {{new_attempt(), 1, 5}, 0, plan->items(), layout, one_data_file(layout.size, 0)};
}

std::string encode(const Part& part) {
  return encode_index(part.save, 0, part.items, part.layout, part.files);
}

TEST(Checksum, IsZipsAndJoinsAtAnySplit) {
  EXPECT_EQ(crc32("123456789"), 0xcbf43926);
  std::string text(70'000, '\0');
  std::iota(text.begin(), text.end(), 0);
  const std::string_view whole = text;
  for (const size_t split : {0, 1, 4096, 69'999, 70'000}) {
    EXPECT_EQ(
        crc32_join(crc32(whole.substr(0, split)), crc32(whole.substr(split)), whole.size() - split),
        crc32(whole));
  }
}

TEST(Copy, TasksOfAnySizeAndAlignmentArriveWholeAndTouchNothingElse) {
  std::vector<std::byte> from(7 << 20);
  std::ranges::generate(from,
                        [n = 0U]() mutable { return static_cast<std::byte>(1 + (n++ % 251)); });
  std::vector<std::byte> to(from.size());
  std::vector<std::byte> expected = to;
  std::vector<CopyTask> tasks;
  uint64_t at = 3;
  for (const uint64_t size : {1, 0, 16'383, 16'449, 5'000'001, 63, 2'000'000}) {
    tasks.push_back({&to[at], &from[at - 2], size});
    std::copy_n(&from[at - 2], size, &expected[at]);
    at += size + 5;
  }
  const std::vector<uint32_t> crcs = copy_all(tasks, 3);
  for (size_t i = 0; i < tasks.size(); ++i) {
    EXPECT_EQ(crcs.at(i), crc32(ByteView(tasks[i].from, tasks[i].size)));
  }
  EXPECT_TRUE(to == expected);
}

TEST(Scatter, AnyPieceFillsItsShareOfAnyRegionFromBlocksOfAnySize) {
  Random random;
  for (int trial = 0; trial < 2000; ++trial) {
    const Shape shape{1 + random.below(4), 1 + random.below(4), 1 + random.below(4)};
    const Box piece = random.box_in(shape);
    const Box region = random.box_in(shape);
    const std::vector<int32_t> stored = positions(piece, shape);
    std::vector<int32_t> expected = positions(region, shape);
    std::ranges::replace_if(
        expected, [&](int32_t at) { return !std::ranges::binary_search(stored, at); }, -1);
    ASSERT_EQ(Scatter::intersect(piece, region), std::ranges::max(expected) >= 0);
    if (!Scatter::intersect(piece, region)) {
      continue;
    }
    const Shape strides = trial % 2 == 0 ? dense_strides(region.sizes) : Shape{1, 20, 4};
    std::vector<int32_t> destination(100, -1);
    const Scatter scatter(piece, region, reinterpret_cast<std::byte*>(destination.data()), strides,
                          4);
    const ByteView bytes = std::as_bytes(std::span(stored));
    for (size_t at = 0, size = 0; at < bytes.size(); at += size) {
      size = 1 + random.below(static_cast<int64_t>(bytes.size() - at));
      scatter.take(at, bytes.subspan(at, size));
    }
    std::vector<int32_t> packed(expected.size());
    gather(reinterpret_cast<std::byte*>(packed.data()),
           reinterpret_cast<std::byte*>(destination.data()), region.sizes, strides, 4);
    ASSERT_EQ(packed, expected);
    ASSERT_EQ(100 - std::ranges::count(destination, -1),
              std::ssize(expected) - std::ranges::count(expected, -1));
  }
}

TEST(Tiling, AgreesWithCountingEveryElement) {
  Random random;
  const Shape shape{2, 2, 2};
  int exact = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    Tiling tiling;
    std::vector<int> covered(8);
    for (int64_t boxes = 1 + random.below(5); boxes > 0; --boxes) {
      const Box box = random.box_in(shape);
      tiling.add(box);
      for (const int32_t at : positions(box, shape)) {
        ++covered[at];
      }
    }
    const auto [least, most] = std::ranges::minmax(covered);
    const Tiling::Verdict verdict = tiling.verdict(shape);
    ASSERT_EQ(verdict == Tiling::Verdict::kExact, least == 1 && most == 1);
    ASSERT_TRUE(verdict != Tiling::Verdict::kGap || least == 0);
    ASSERT_TRUE(verdict != Tiling::Verdict::kOverlap || most > 1);
    exact += verdict == Tiling::Verdict::kExact ? 1 : 0;
  }
  EXPECT_GT(exact, 50) << "too few trials were exact tilings";
}

// Comparing each tensor's pieces in pairs would take two billion steps.
TEST(Contents, FindsOneMisplacedPieceAmongTwoMillion) {
  const Dtype* dtype = find_dtype("float32");
  std::vector<Part> parts(2048);
  for (int64_t rank = 0; rank < 2048; ++rank) {
    parts[rank].items.reserve(1024);
    for (int key = 0; key < 1024; ++key) {
      const bool misplaced = key == 1023 && rank == 1000;
      parts[rank].items.push_back({.key = std::to_string(key),
                                   .dtype = dtype,
                                   .shape = {4096},
                                   .piece = {{(2 * rank) + (misplaced ? 1 : 0)}, {2}}});
    }
  }
  EXPECT_TRUE(fails(Contents::join(std::move(parts)), Code::kInvalidArgument,
                    "2048 pieces of '1023' overlap"));
}

TEST(Contents, RanksMustAgreeOnWhatAKeyIs) {
  const auto join = [](const Item& first, const Item& second) {
    return Contents::join({Part{.items = {first}}, Part{.items = {second}}});
  };
  const Item left{.key = "w", .dtype = find_dtype("int8"), .shape = {4}, .piece = {{0}, {2}}};
  Item right = left;
  right.piece = {{3}, {1}};
  EXPECT_TRUE(fails(join(left, right), Code::kInvalidArgument, "leave a gap"));
  right.piece = {{2}, {2}};
  EXPECT_EQ(must(join(left, right)).find("w", 7).size(), 2);
  right.dtype = find_dtype("uint8");
  EXPECT_TRUE(
      fails(join(left, right), Code::kInvalidArgument, "shared uint8 tensor of [4] on rank 1"));

  const Item shared{.key = "v", .kind = Kind::kPickle};
  Item own = shared;
  own.per_rank = true;
  EXPECT_TRUE(fails(join(shared, shared), Code::kInvalidArgument, "overlap"));
  EXPECT_TRUE(fails(join(shared, own), Code::kInvalidArgument, "per-rank value on rank 1"));
  EXPECT_EQ(must(join(own, own)).find("v", 1)[0].rank, 1);
  Item held = left;
  held.per_rank = true;
  held.holder = 0;
  Item other_half = held;
  other_half.piece.offsets = {2};
  EXPECT_EQ(must(join(held, other_half)).find("w", 0).size(), 2);
  EXPECT_TRUE(must(join(held, other_half)).find("w", 1).empty());
}

TEST(Index, KeepsEveryFieldOfItsItems) {
  const Item piece{.key = std::string("a\0\"é", 5),
                   .dtype = find_dtype("bfloat16"),
                   .shape = {4, 3},
                   .piece = {{1, 0}, {2, 3}},
                   .device = "cuda:1",
                   .per_rank = true,
                   .holder = 0,
                   .path = {"a", -1}};
  Item alias = piece;
  alias.key = "b";
  alias.alias_of = 0;
  const Part part = part_with({piece, alias, {.key = "c", .kind = Kind::kPickle}});
  const Part decoded = must(decode_index(encode(part)));
  EXPECT_TRUE(decoded.items == part.items);
  EXPECT_EQ(encode(decoded), encode(part));
}

TEST(Index, RefusesRecordsThatDoNotFitThoughItsChecksumHolds) {
  const Part good =
      part_with({{.key = "w", .dtype = find_dtype("int64"), .shape = {4}, .piece = {{0}, {4}}}});
  const auto decode_changed = [&](const std::function<void(Part&)>& change) {
    Part part = good;
    change(part);
    return decode_index(encode(part));
  };
  EXPECT_TRUE(
      fails(decode_changed([](Part& p) { p.layout.records[0].payload.size = 8; }), Code::kCorrupt));
  EXPECT_TRUE(fails(decode_changed([](Part& p) { p.layout.records[0].payload.offset = -8; }),
                    Code::kCorrupt));
  EXPECT_TRUE(
      fails(decode_changed([](Part& p) { p.layout.structure.size = 1 << 30; }), Code::kCorrupt));
  EXPECT_TRUE(
      fails(decode_changed([](Part& p) { p.items[0].piece.offsets = {1}; }), Code::kCorrupt));
  EXPECT_TRUE(fails(decode_changed([](Part& p) { p.items[0].alias_of = 3; }), Code::kCorrupt));
  EXPECT_TRUE(
      fails(decode_changed([](Part& p) { p.save.attempt = "../../../outside"; }), Code::kCorrupt));
}

TEST(Manifest, NewerFormatIsRefusedByVersionAndNonsenseAsDamage) {
  EXPECT_TRUE(
      fails(decode_manifest(R"({"version": 3, "anything": []})"), Code::kUnsupported, "version 3"));
  for (const std::string& text : {std::string(), std::string("[]"), std::string(1 << 20, '[')}) {
    EXPECT_TRUE(fails(decode_manifest(text), Code::kCorrupt));
  }
  std::string with_crlf = encode_manifest({{new_attempt(), 1, 5}});
  with_crlf.insert(with_crlf.size() - 1, "\r");
  EXPECT_EQ(must(decode_manifest(with_crlf)).save.step, 5);
}

}  // namespace
}  // namespace stoker::checkpoint
