#include <cmath>

#include "common/bytes.h"
#include "common/digest.h"
#include "common/text.h"
#include "tests/cpp/support/expect.h"

namespace stoker::testing {
namespace {

TEST(Result, ReadingTheValueOfAFailureThrowsItsMessage) {
  const Result<std::string> failed = Error{Code::kNotFound, "there is no cuda:7"};
  try {
    ADD_FAILURE() << failed->size();
  } catch (const std::runtime_error& thrown) {
    EXPECT_STREQ(thrown.what(), "stoker: there is no cuda:7");
  }
}

TEST(Bytes, AreReadAsPeopleWriteThem) {
  EXPECT_EQ(must(parse_bytes("4096")), Bytes{4096});
  EXPECT_EQ(must(parse_bytes(" 512 MiB ")), mebibytes(512));
  EXPECT_EQ(must(parse_bytes("1.5gb")), Bytes{1'500'000'000});
  EXPECT_EQ(must(parse_bytes("2G")), gibibytes(2));
}

TEST(Bytes, AmbiguousOrImpossibleOnesAreRefused) {
  for (const char* text : {"", "-1", "1,5 GB", "ten", "1e30", "nan", "inf", "5 parsecs"}) {
    EXPECT_TRUE(fails(parse_bytes(text), Code::kInvalidArgument, "is not a size")) << text;
  }
}

TEST(Bytes, PrintWithThreeDigits) {
  EXPECT_EQ(to_string(Bytes{1023}), "1023 B");
  EXPECT_EQ(to_string(mebibytes(1000)), "1000 MiB");
  EXPECT_EQ(to_string(mebibytes(11469)), "11.2 GiB");
}

TEST(Duration, IsReadAsPeopleWriteIt) {
  EXPECT_EQ(must(parse_duration("250ms")), 250ms);
  EXPECT_EQ(must(parse_duration("10 Min")), 10min);
  EXPECT_EQ(must(parse_duration("1.5")), 1500ms);
  EXPECT_TRUE(fails(parse_duration("soon"), Code::kInvalidArgument));
}

TEST(Deadline, AnEndlessWaitDoesNotWrapIntoThePast) {
  EXPECT_TRUE(Deadline::after(from_seconds(INFINITY)).is_never());
  EXPECT_GT(Deadline::after(from_seconds(1e9)).poll_timeout(), 0);
  EXPECT_TRUE(Deadline::after(-1s).expired());
}

TEST(Digest, IsBlake2b256) {
  // From `printf abc | b2sum -l 256`.
  const std::string known = "bddd813c634239723171ef3fee98579b94964e3bb1cb3e427262c8c068d52319";
  EXPECT_EQ(Digest::of("abc").hex(), known);
  EXPECT_EQ(Digest::from_hex(known), Digest::of("abc"));
  EXPECT_FALSE(Digest::from_hex(known.substr(2) + "zz"));
}

TEST(Digest, FieldsDoNotRunTogether) {
  EXPECT_NE(Hasher().field("ab").field("c").finish(), Hasher().field("a").field("bc").finish());
}

TEST(Text, OnlyOneWholeLeadingByteOrderMarkIsRemoved) {
  EXPECT_EQ(without_byte_order_mark("\uFEFF\uFEFFx"), "\uFEFFx");
  EXPECT_EQ(without_byte_order_mark("x\uFEFF"), "x\uFEFF");
  EXPECT_EQ(without_byte_order_mark("\xEF\xBB"), "\xEF\xBB");
}

TEST(Text, ControlCharactersAreEscapedAndAccentsKept) {
  EXPECT_EQ(printable("é\n\x1b[2J"), "é\\n\\x1b[2J");
}

}  // namespace
}  // namespace stoker::testing
