// The builds that each release stored, which tests/python/formats/make_release.py makes.

#include "common/files/file_system.h"
#include "services/contracts/compile/build_spec.h"
#include "stoker/compiler.h"
#include "tests/cpp/support/expect.h"

namespace stoker::compile {
namespace {

using testing::must;

constexpr std::string_view kSymbol = "_Z5twiceIfEvPT_";

std::vector<std::string> from_each_release(std::string_view name) {
  std::vector<std::string> files;
  for (const std::string& release : must(local_file_system().list(STOKER_RELEASES))) {
    files.push_back(
        must(read_file(local_file_system(), Path(STOKER_RELEASES) / release / name, mebibytes(1))));
  }
  EXPECT_FALSE(files.empty());
  return files;
}

bool is_the_ptx(const std::string& image) {
  return image.find(".target sm_90") != std::string::npos &&
         image.find(fmt::format(".entry {}(", kSymbol)) != std::string::npos;
}

TEST(Releases, ABundleGivesEachOfItsImages) {
  constexpr int kNewerDriver = 99000;
  for (const std::string& bundle : from_each_release("twice.bundle")) {
    const std::string cubin = must(select_image(bundle, 86, kNewerDriver));
    EXPECT_TRUE(cubin.starts_with("\177ELF"));
    EXPECT_NE(cubin.find(kSymbol), std::string::npos);
    EXPECT_TRUE(is_the_ptx(must(select_image(bundle, 100, kNewerDriver))));
    EXPECT_TRUE(testing::fails(select_image(bundle, 86, 11000), Code::kUnsupported, "by CUDA 1"));
  }
}

TEST(Releases, AProductGivesItsOutputAndSymbols) {
  for (const std::string& packed : from_each_release("twice.product")) {
    const Product product = must(unpack_product(packed));
    EXPECT_TRUE(is_the_ptx(product.bytes));
    EXPECT_EQ(product.log, "");
    EXPECT_GT(product.compile_time.count(), 0);
    EXPECT_EQ(product.lowered_names.at("twice<float>"), kSymbol);
  }
}

}  // namespace
}  // namespace stoker::compile
