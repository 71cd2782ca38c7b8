#include "services/client/cache/export_bundle.h"
#include "tests/cpp/cache_service/samples.h"
#include "tests/cpp/support/expect.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::cache {
namespace {

using testing::fails;
using testing::must;

class CacheBundle : public ::testing::Test {
 protected:
  std::string write(const std::vector<PutItem>& entries) const {
    const auto file = must(local_file_system().open(path, OpenMode::kCreate, Caching::kBuffered));
    BundleWriter writer(*file);
    for (const PutItem& entry : entries) {
      must(writer.add(entry));
    }
    must(writer.finish());
    return contents_of(path);
  }

  /// The values in a file with these contents.
  Result<std::vector<std::string>> read(std::string_view contents) const {
    overwrite(path, contents);
    const auto file = must(local_file_system().open(path, OpenMode::kRead, Caching::kBuffered));
    std::vector<std::string> values;
    STOKER_TRY(read_bundle(*file, path, [&](std::span<const PutItem> entries) {
      for (const PutItem& entry : entries) {
        values.emplace_back(entry.value);
      }
      return Status();
    }));
    return values;
  }

  testing::TempDir folder;
  Path path = folder.path() / "bundle";
};

TEST_F(CacheBundle, EveryTruncationFlipOrAdditionIsRefused) {
  const std::string whole = write({{{"a", "k/1"}, "one"}, {{"b", "k/2"}, ""}});
  EXPECT_EQ(must(read(whole)), (std::vector<std::string>{"one", ""}));
  for (std::size_t at = 0; at < whole.size(); ++at) {
    std::string flipped = whole;
    flipped[at] ^= 1;
    EXPECT_FALSE(read(flipped)) << at;
    EXPECT_FALSE(read(whole.substr(0, at))) << at;
  }
  EXPECT_TRUE(fails(read(whole + "\n"), Code::kCorrupt, "past its end"));
}

TEST_F(CacheBundle, AMissingChunkIsNoticed) {
  const std::string large = noise(1, 9 << 20);
  const std::size_t one_chunk = write({{{"a", "k/1"}, large}}).size();
  std::string two = write({{{"a", "k/1"}, large}, {{"a", "k/2"}, "small"}});
  EXPECT_EQ(must(read(two)).size(), 2);
  constexpr std::size_t kEndMark = 36;
  EXPECT_TRUE(fails(read(two.erase(one_chunk - kEndMark, two.size() - one_chunk)), Code::kCorrupt));
}

TEST_F(CacheBundle, ForeignAndNewerFilesAreNamedAsSuch) {
  std::string newer = write({});
  EXPECT_TRUE(must(read(newer)).empty());
  newer[11] = 2;
  EXPECT_TRUE(fails(read(newer), Code::kUnsupported, "version 2"));
  EXPECT_TRUE(fails(read("PK\3\4 and the rest of a zip"), Code::kInvalidArgument, "not a bundle"));
}

TEST_F(CacheBundle, AnEntryThatTheDaemonWouldRefuseSpoilsTheBundle) {
  EXPECT_TRUE(fails(read(write({{{"a b", "k"}, "v"}})), Code::kCorrupt, "namespace"));
}

}  // namespace
}  // namespace stoker::cache
