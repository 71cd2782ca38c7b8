#include "services/contracts/cache/compression.h"

#include <gtest/gtest.h>

#include "tests/cpp/cache_service/samples.h"

namespace stoker::cache {
namespace {

constexpr std::size_t kHeaderSize = 9;

class CacheCompression : public ::testing::TestWithParam<Codec> {
 protected:
  std::string restored(std::string_view compressed, Bytes limit = mebibytes(1)) {
    const auto plain = decompress(compressed, limit, scratch_);
    return plain ? std::string(*plain) : "refused";
  }

  const std::string text = noise(1, 1000) + std::string(9000, 'a');

 private:
  std::string scratch_;
};

TEST_P(CacheCompression, WhatShrinksComesBack) {
  const std::string compressed = compress(text, GetParam());
  EXPECT_EQ(compressed[0], static_cast<char>(GetParam()));
  EXPECT_LT(compressed.size(), 1200U);
  EXPECT_TRUE(restored(compressed) == text);
}

TEST_P(CacheCompression, ASizeThatTheBodyCannotHoldGetsNoMemory) {
  std::string scratch;
  const std::string zeros(mebibytes(64).count, '\0');
  const std::string compressed = compress(zeros, GetParam());
  EXPECT_FALSE(decompress(compressed.substr(0, 100), gibibytes(1), scratch));
  EXPECT_TRUE(scratch.empty());
  EXPECT_TRUE(decompress(compressed, gibibytes(1), scratch) && scratch == zeros);
}

TEST_P(CacheCompression, WhatDoesNotShrinkIsKeptAsItIs) {
  for (const std::string& bytes : {std::string(), std::string("a"), noise(2, 5000)}) {
    const std::string compressed = compress(bytes, GetParam());
    EXPECT_TRUE(compressed.substr(kHeaderSize) == bytes);
    EXPECT_TRUE(restored(compressed) == bytes);
  }
}

TEST_P(CacheCompression, ACutBodyAWrongSizeOrAnUnknownCodecIsRefused) {
  const std::string compressed = compress(text, GetParam());
  for (std::size_t size = 0; size < compressed.size(); ++size) {
    EXPECT_TRUE(restored(compressed.substr(0, size)) == "refused") << size;
  }
  for (const std::size_t offset : {std::size_t{0}, kHeaderSize - 1}) {
    std::string changed = compressed;
    changed[offset] ^= 0x10;
    EXPECT_TRUE(restored(changed) == "refused") << offset;
  }
  EXPECT_TRUE(restored(compressed, Bytes{text.size() - 1}) == "refused");
}

INSTANTIATE_TEST_SUITE_P(Codecs, CacheCompression, ::testing::Values(Codec::kZstd, Codec::kLz4),
                         [](const auto& test) {
                           return test.param == Codec::kZstd ? "Zstd" : "Lz4";
                         });

}  // namespace
}  // namespace stoker::cache
