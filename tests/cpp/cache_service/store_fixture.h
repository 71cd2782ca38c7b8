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
    store_manager.reset();
    store_manager = testing::must(StoreManager::open(
        {.directory = folder.path(),
         .size_cap = cap,
         .files = local_file_system(),
         .clock = clock,
         .on_removal = [this](std::string_view,
                              Removal why) { ++(why == Removal::kCorrupt ? corrupt : removed); },
         .on_rebuild = [this] { ++rebuilds; },
         .environment = volume.environment()}));
  }

  Result<Store::PutResult> offer(std::string_view name, std::string_view value,
                                 bool replace = false) const {
    return store_manager->put({.key = {"test", name}, .value = value, .replace = replace});
  }

  /// Tries again while freeing disk is behind, as it may be on a busy machine.
  Store::PutResult put(std::string_view name, std::string_view value, bool replace = false) const {
    Result<Store::PutResult> written = Error{};
    EXPECT_TRUE(testing::eventually([&] {
      written = offer(name, value, replace);
      return written || written.error().code != Code::kOverloaded;
    }));
    return testing::must(written);
  }

  Result<std::optional<std::string>> try_get(std::string_view name) const {
    STOKER_ASSIGN(const auto opened, store_manager->read());
    std::optional<std::string> value;
    STOKER_TRY(
        opened->get(address(name), gibibytes(1), [&](std::string_view read) { value = read; }));
    return value;
  }
  std::optional<std::string> get(std::string_view name) const {
    return testing::must(try_get(name));
  }

  StoreManager::Access store() const { return testing::must(store_manager->read()); }

  testing::TempDir folder;
  FaultyVolume volume;
  SystemClock clock;
  std::atomic<int> removed = 0;
  std::atomic<int> corrupt = 0;
  std::atomic<int> rebuilds = 0;
  std::unique_ptr<StoreManager> store_manager;
};

}  // namespace stoker::cache
