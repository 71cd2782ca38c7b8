#pragma once

#include <atomic>
#include <optional>

#include "cache_service/store/store_manager.h"
#include "tests/cpp/cache_service/faulty_volume.h"
#include "tests/cpp/cache_service/samples.h"
#include "tests/cpp/support/expect.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::cache {

/// A real store with the smallest cap, in this process.
class StoreFixture : public ::testing::Test {
 protected:
  static constexpr Bytes kCap = mebibytes(16);

  static std::string address(std::string_view name) { return address_of({"test", name}); }

  void SetUp() override { reopen(); }

  void reopen(Bytes cap = kCap) {
    keeper.reset();
    keeper = testing::must(StoreKeeper::open(
        {.directory = folder.path(),
         .size_cap = cap,
         .files = local_file_system(),
         .clock = clock,
         .on_removal = [this](std::string_view,
                              Removal why) { ++(why == Removal::kCorrupt ? corrupt : removed); },
         .on_rebuild = [this] { ++rebuilds; },
         .environment = volume.environment()}));
  }

  Result<Store::Written> offer(std::string_view name, std::string_view value,
                               bool replace = false) const {
    return keeper->put({.key = {"test", name}, .value = value, .replace = replace});
  }

  /// Tries again while freeing disk is behind, as it may be on a busy machine.
  Store::Written put(std::string_view name, std::string_view value, bool replace = false) const {
    Result<Store::Written> written = Error{};
    EXPECT_TRUE(testing::eventually([&] {
      written = offer(name, value, replace);
      return written || written.error().code != Code::kOverloaded;
    }));
    return testing::must(written);
  }

  Result<std::optional<std::string>> try_get(std::string_view name) const {
    STOKER_ASSIGN(const auto opened, keeper->read());
    std::optional<std::string> value;
    STOKER_TRY(
        opened->get(address(name), gibibytes(1), [&](std::string_view read) { value = read; }));
    return value;
  }
  std::optional<std::string> get(std::string_view name) const {
    return testing::must(try_get(name));
  }

  StoreKeeper::Access store() const { return testing::must(keeper->read()); }

  testing::TempDir folder;
  FaultyVolume volume;
  SystemClock clock;
  std::atomic<int> removed = 0;
  std::atomic<int> corrupt = 0;
  std::atomic<int> rebuilds = 0;
  std::unique_ptr<StoreKeeper> keeper;
};

}  // namespace stoker::cache
