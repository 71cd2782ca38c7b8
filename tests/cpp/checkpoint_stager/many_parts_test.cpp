// What a commit and a restore read of a save with many parts.

#include <algorithm>
#include <random>

#include "checkpoint_stager/storage/step_describer.h"
#include "services/client/checkpoint/snapshot.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/piece_map.h"
#include "tests/cpp/checkpoint_stager/job.h"

namespace stoker::checkpoint {
namespace {

/// Returns the parts of a matrix that is cut as evenly as FSDP2 and tensor parallelism would.
std::vector<Part> sharded_parts(uint32_t rows, uint32_t columns, const Shape& shape) {
  std::vector<Part> parts;
  for (uint32_t rank = 0; rank < rows * columns; ++rank) {
    Item item{.key = "w", .dtype = find_dtype("float32"), .shape = shape};
    for (const auto [place, places] :
         {std::array{rank / columns, rows}, {rank % columns, columns}}) {
      const int64_t whole = shape[item.piece.sizes.size()];
      const int64_t share = (whole + places - 1) / places;
      item.piece.offsets.push_back(share * place);
      item.piece.sizes.push_back(std::clamp<int64_t>(whole - (share * place), 0, share));
    }
    parts.push_back(
        {.rank = rank, .items = {item, {.key = "rng", .kind = Kind::kPickle, .per_rank = true}}});
  }
  return parts;
}

std::string map_of(std::vector<Part> parts) {
  return PieceMap::encode(must(Contents::join(std::move(parts))));
}

TEST(PieceMap, DoesNotGrowWithTheRanks) {
  EXPECT_LT(map_of(sharded_parts(16384, 1, {50257, 4096})).size(), 300);
  EXPECT_LT(map_of(sharded_parts(2048, 8, {50257, 4099})).size(), 400);
}

TEST(PieceMap, NamesJustTheRanksThatHoldARegion) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): a failure must recur.
  std::mt19937 random(1);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random()) % end; };
  for (int round = 0; round < 300; ++round) {
    const Shape shape{1 + below(40), 1 + below(40)};
    std::vector<Part> parts = sharded_parts(1 + below(9), 1 + below(5), shape);
    if (round % 3 == 0) {
      std::ranges::shuffle(parts, random);
    }
    Box region{{below(shape[0]), below(shape[1])}, {}};
    region.sizes = {1 + below(shape[0] - region.offsets[0]),
                    1 + below(shape[1] - region.offsets[1])};
    std::vector<uint32_t> expected;
    for (uint32_t rank = 0; rank < parts.size(); ++rank) {
      if (Scatter::intersect(parts[rank].items[0].piece, region)) {
        expected.push_back(rank);
      }
    }
    const PieceMap map = must(PieceMap::decode(map_of(parts)));
    std::vector<uint32_t> found = map.ranks_within("w", 0, region);
    std::erase_if(found, [&](uint32_t rank) { return parts[rank].items[0].tensor_bytes() == 0; });
    std::ranges::sort(found);
    EXPECT_EQ(found, expected) << round;
    EXPECT_EQ(map.first_ranks(3), std::vector<uint32_t>{0});
  }
}

TEST(PieceMap, KeepsTheValuesOfDifferentHoldersApart) {
  std::vector<Part> parts;
  for (uint32_t holder = 0; holder < 12; holder += 3) {
    for (Part& part : sharded_parts(3, 1, {6, 1})) {
      part.items[0].per_rank = true;
      part.items[0].holder = holder;
      parts.push_back(std::move(part));
    }
  }
  const PieceMap map = must(PieceMap::decode(map_of(parts)));
  EXPECT_EQ(map.ranks_within("w", 6, Box::whole({6, 1})), (std::vector<uint32_t>{7, 8}));
  EXPECT_EQ(map.first_rank("w", 7), std::nullopt);
}

/// Indexes of four ranks, with no data.
class Described : public ::testing::Test {
 protected:
  Described() {
    for (Part& part : parts_) {
      part.layout = {.records = {{0, 100, {64, 16}}, {100, 50, {110, 5}}}, .size = 1000};
    }
  }

  /// Stores the indexes as the next save, and describes it as a job's stager would.
  Result<StepDescription> describe_next() {
    save_.saved_at = ++save_.sequence;
    for (const Part& part : parts_) {
      const std::string index =
          encode_index(save_, part.rank, part.items, part.layout, one_data_file(1000, 0));
      must(local_file_system().replace(index_path(part.rank), bytes_of(index),
                                       Durability::kUnsynced));
    }
    return describer_.describe(local_file_system(), folder_.path(), save_);
  }

  void expect_next_is_described_as_if_first() {
    const StepDescription next = must(describe_next());
    const StepDescription fresh =
        must(StepDescriber().describe(local_file_system(), folder_.path(), save_));
    EXPECT_EQ(next.metadata, fresh.metadata);
    EXPECT_EQ(next.piece_map, fresh.piece_map);
    EXPECT_EQ(encode_manifest(next.manifest), encode_manifest(fresh.manifest));
  }

  [[nodiscard]] Path index_path(uint32_t rank) const {
    return folder_.path() / part_file_name(save_, rank, kIndexSuffix);
  }

  TempDir folder_;
  SaveInfo save_{.attempt = new_attempt(), .world_size = 4};
  std::vector<Part> parts_ = sharded_parts(4, 1, {8, 2});
  StepDescriber describer_;
};

TEST_F(Described, EachSaveIsAsIfItWereTheFirst) {
  expect_next_is_described_as_if_first();
  expect_next_is_described_as_if_first();
  parts_[0].layout.records[1] = {128, 70, {140, 25}};
  expect_next_is_described_as_if_first();
  save_.quality.metrics = {{"a", 1.0}, {"items", NAN}};
  expect_next_is_described_as_if_first();
  parts_[3].layout.records[0] = {320, 100, {384, 16}};
  expect_next_is_described_as_if_first();
  parts_[2].layout.records[0].has_nan = true;
  expect_next_is_described_as_if_first();
  std::swap(parts_[1].items[0].piece, parts_[2].items[0].piece);
  expect_next_is_described_as_if_first();
  parts_[3].items[1].key = "only on rank 3";
  expect_next_is_described_as_if_first();
}

TEST_F(Described, ALaterSaveWhosePiecesOverlapIsRefused) {
  must(describe_next());
  parts_[3].items[0].piece = parts_[2].items[0].piece;
  EXPECT_TRUE(fails(describe_next(), Code::kInvalidArgument, "overlap"));
}

TEST_F(Described, DamageToItemsThatAreNotParsedIsFound) {
  must(describe_next());
  flip_byte(index_path(2), std::filesystem::file_size(index_path(2)) - 20);
  EXPECT_TRUE(
      fails(describer_.describe(local_file_system(), folder_.path(), save_), Code::kCorrupt));
}

TEST_F(Described, ALaterSaveLeavesUnchangedItemsUnparsed) {
  const StepDescription first = must(describe_next());
  // Only parsing its items would show that this rank's value lies outside its file.
  parts_[2].layout.records[1] = {5000, 50, {5010, 5}};
  EXPECT_EQ(must(describe_next()).piece_map, first.piece_map);
  EXPECT_TRUE(
      fails(StepDescriber().describe(local_file_system(), folder_.path(), save_), Code::kCorrupt));
}

/// A step of twelve ranks, each of which has saved its own number in its share.
class TwelveParts : public Job {
 protected:
  static constexpr uint32_t kRanks = 12;
  static constexpr int64_t kShare = kElements / kRanks;

  TwelveParts() {
    WriterOptions options{.directory = directory_, .attempt = new_attempt(), .world_size = kRanks};
    std::vector<Rank> ranks;
    std::shared_ptr<Save> last;
    for (; options.rank < kRanks; ++options.rank) {
      last = ranks.emplace_back(node_, options).save(1, static_cast<float>(options.rank));
    }
    must(wait(last));
    step_ = stored_steps(directory_).at(0);
    map_ = step_.path / part_file_name(step_.save, 0, kPieceMapSuffix);
  }

  /// Reads and checks some elements as rank 7, and returns the ranks whose parts that opened.
  [[nodiscard]] std::vector<uint32_t> read(int64_t first, int64_t count) const {
    const auto snapshot = must(
        Snapshot::open(local_file_system(), step_, std::nullopt, Snapshot::Indexes::kAsNeeded));
    std::vector<float> data(count, -1);
    const ReadRequest request{"w", reinterpret_cast<std::byte*>(data.data()),
                              Box{{first}, {count}}};
    must(snapshot->read({&request, 1}, 7));
    for (int64_t i = 0; i < count; ++i) {
      EXPECT_EQ(static_cast<int64_t>(data[i]), (first + i) / kShare);
    }
    std::vector<uint32_t> opened;
    for (uint32_t rank = 0; rank < kRanks; ++rank) {
      if (snapshot->contents().has_part(rank)) {
        opened.push_back(rank);
      }
    }
    return opened;
  }

  Step step_;
  Path map_;
};

TEST_F(TwelveParts, ARankOpensOnlyThePartsThatItNeeds) {
  EXPECT_EQ(read(7 * kShare, kShare), std::vector<uint32_t>{7});
  EXPECT_EQ(read((2 * kShare) + 1, kShare), (std::vector<uint32_t>{2, 3, 7}));
  EXPECT_EQ(read(0, kElements).size(), kRanks);
}

TEST_F(TwelveParts, AMapThatIsDamagedMissingOrWrongCostsOnlyTime) {
  const auto verify = [&] {
    return must(Snapshot::open(local_file_system(), step_, std::nullopt))->verify({});
  };
  flip_byte(map_, 40);
  EXPECT_EQ(read(kShare, kShare).size(), kRanks);
  EXPECT_EQ(verify().size(), 1);

  std::filesystem::remove(map_);
  EXPECT_EQ(read(kShare, kShare).size(), kRanks);
  EXPECT_TRUE(verify().empty());

  std::vector<Part> parts =
      must(Contents::read(local_file_system(), step_.path, step_.save)).parts();
  std::ranges::reverse(parts);
  must(local_file_system().replace(map_, bytes_of(map_of(parts)), Durability::kUnsynced));
  EXPECT_EQ(read(kShare, kShare).size(), kRanks);
}

}  // namespace
}  // namespace stoker::checkpoint
