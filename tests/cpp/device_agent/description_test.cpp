// Reading what describes a tensor or a kernel: DLPack views, signatures and ELF symbols.
#include <fmt/format.h>

#include <algorithm>
#include <random>

#include "common/files/file_system.h"
#include "services/client/device/elf_symbol.h"
#include "services/client/device/signature.h"
#include "services/contracts/device/layout.h"
#include "tests/cpp/support/expect.h"

namespace stoker::agent {
namespace {

using testing::fails;
using testing::must;
using Octets = std::vector<uint8_t>;

constexpr dlpack::DataType kUInt4{dlpack::TypeCode::kUInt, 4, 1};

Result<Octets> gather(Octets data, dlpack::DataType dtype, std::vector<int64_t> shape,
                      std::vector<int64_t> strides, uint64_t offset = 0, uint64_t flags = 0) {
  STOKER_ASSIGN(const auto view, StridedView::of({data.data(),
                                                  {},
                                                  static_cast<int32_t>(shape.size()),
                                                  dtype,
                                                  shape.data(),
                                                  strides.data(),
                                                  offset},
                                                 flags));
  Octets dense(view.layout().bytes, 0xFF);
  view.gather(view.span().data(), reinterpret_cast<std::byte*>(dense.data()));
  return dense;
}

TEST(StridedView, PackedAndPaddedNibblesComeOutPacked) {
  EXPECT_EQ(must(gather({0x10, 0x32, 0x54}, kUInt4, {3, 2}, {1, 3})), (Octets{0x30, 0x41, 0x52}));
  EXPECT_EQ(must(gather({0x10, 0x32, 0x54}, kUInt4, {3}, {-1}, 2)), (Octets{0x34, 0x02}));
  EXPECT_EQ(must(gather({1, 2, 3}, kUInt4, {3}, {1}, 0, dlpack::kFlagSubBytePadded)),
            (Octets{0x21, 0x03}));
}

TEST(StridedView, ImpossibleViewsAreErrors) {
  EXPECT_TRUE(fails(gather({0}, {}, {-1}, {1}), Code::kInvalidArgument, "negative"));
  EXPECT_TRUE(
      fails(gather({0}, {}, {1L << 40, 1L << 40}, {0, 0}), Code::kInvalidArgument, "too large"));
  EXPECT_TRUE(fails(gather({0}, {}, {4}, {INT64_MIN}), Code::kInvalidArgument, "too large"));
  EXPECT_TRUE(fails(gather({0}, {dlpack::TypeCode::kInt, 0, 1}, {1}, {1}), Code::kInvalidArgument));
  EXPECT_TRUE(fails(gather({}, {}, {1}, {1}), Code::kInvalidArgument, "no data"));
  EXPECT_TRUE(fails(StridedView::of({.ndim = -1}, 0), Code::kInvalidArgument, "dimensions"));
  EXPECT_EQ(must(gather({}, {}, {3, 0}, {7, 9})), Octets{});
}

std::string parsed(std::string_view text) {
  std::vector<std::string> names;
  std::ranges::transform(must(parse_signature(text)), std::back_inserter(names), describe);
  return fmt::format("{}", fmt::join(names, ","));
}

TEST(Signature, IsReadAsPeopleWriteIt) {
  EXPECT_EQ(
      parsed(" (const float *x, float const* __restrict__ y,\r\n unsigned long n, int8_t, void*) "),
      "const float32*,const float32*,uint64,int8,void*");
  EXPECT_EQ(parsed("void"), "");
  EXPECT_TRUE(fails(parse_signature("long double"), Code::kInvalidArgument, "long double"));
  EXPECT_TRUE(fails(parse_signature("flaot*"), Code::kInvalidArgument, "flaot"));
  EXPECT_TRUE(fails(parse_signature("int, void"), Code::kInvalidArgument, "parameter 1"));
}

TEST(ElfSymbol, DamagedFilesNeverYieldBytesFromOutsideThem) {
  std::string file = must(read_file(local_file_system(), PLUGIN_V1, mebibytes(256)));
  ASSERT_TRUE(read_elf_symbol(file, "stoker_backend"));
  EXPECT_FALSE(read_elf_symbol(file, "stoker_backen"));
  EXPECT_FALSE(
      read_elf_symbol(std::string_view(file).substr(0, file.size() / 2), "stoker_backend"));
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed): repeatable
  for (int round = 0; round < 2000; ++round) {
    // The file's header, or the section headers at its end.
    char& victim = file[round % 2 == 0 ? random() % 64 : file.size() - 1 - random() % 2048];
    const char before = std::exchange(victim, static_cast<char>(random()));
    if (const auto found = read_elf_symbol(file, "stoker_backend"); found && !found->empty()) {
      ASSERT_TRUE(found->data() >= file.data() &&
                  found->data() + found->size() <= file.data() + file.size());
    }
    victim = before;
  }
}

}  // namespace
}  // namespace stoker::agent
