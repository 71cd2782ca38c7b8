#include "compile_worker/toolchains/precompiled_headers.h"
#include "services/client/compile/cxx_command.h"
#include "services/client/compile/directives.h"
#include "services/client/compile/nvcc_command.h"
#include "services/contracts/compile/cuda_bundle.h"
#include "services/contracts/compile/depfile.h"
#include "services/contracts/compile/string_list.h"
#include "stoker/compiler.h"
#include "tests/cpp/support/expect.h"

namespace stoker::compile {
namespace {

using testing::fails;
using testing::must;
using Words = std::vector<std::string>;

Words headers_in(std::string_view text) {
  Words names;
  for (const HeaderName& header : scan_directives(text).headers) {
    names.push_back(header.name);
  }
  return names;
}

Words words(std::string_view line) {
  const auto pieces = split(line, ' ');
  return {pieces.begin(), pieces.end()};
}

TEST(Directives, FindsAnIncludeHoweverItIsSpelled) {
  for (const char* text :
       {"#include <a.h>", "\xEF\xBB\xBF#include \"a.h\"\r\n", "int x;\r#include<a.h>\r",
        " /* x\n y */ # /**/ include /**/ <a.h>", "#inc\\\nlude \\ \r\n<a.h>", "%:include <a.h>",
        "#if 0\nit's\n#include_next <a.h>\n#endif", "#if X && __has_include (<a.h>)",
        "#if FMT_HAS_INCLUDE(\"a.h\")", "char c = '\"'; // /*\n#include <a.h>",
        "auto s = \"/*\";\n#include <a.h>", "int n = 1'0; auto s = \"'/*\";\n#include <a.h>",
        "auto s = R\"x(\")/*)x\";\n#include <a.h>"}) {
    EXPECT_EQ(headers_in(text), Words{"a.h"}) << text;
  }
}

TEST(Directives, IgnoresCommentsAndStrings) {
  const Directives found = scan_directives(
      "// __TIME__ \\\n#include <a>\n/*\n#include <b>\n*/ R\"(\n#include <c>\n)\" \"__DATE__\"");
  EXPECT_TRUE(found.headers.empty());
  EXPECT_EQ(found.uncacheable, "");
}

TEST(Directives, ReportsWhatNoKeyCanCover) {
  for (const char* text :
       {"auto t = __TIMESTAMP__;", R"(asm(".incbin \"x\"");)", "#embed <x>",
        "#if __has_include(NAME)", "#define HAS(x) __has_include(x)", "#define HAS __has_include",
        "#define MY_HAS_INCLUDE __has_include(CONFIG)",
        "#define MY_HAS_INCLUDE(x) __has_include(<sub/x>)"}) {
    EXPECT_NE(scan_directives(text).uncacheable, "") << text;
  }
  EXPECT_EQ(
      scan_directives("#if defined(__has_include)\n#define MY_HAS_INCLUDE(x) __has_include(x)")
          .uncacheable,
      "");
  EXPECT_TRUE(scan_directives("#include NAME").computed_include);
}

TEST(Directives, ResolvesThrustsChoiceOfBackEnd) {
  const char* const text = "#define H <__THRUST_HOST_SYSTEM_ROOT/detail/sort.h>\n#include H\n";
  EXPECT_FALSE(scan_directives(text).computed_include);
  EXPECT_EQ(headers_in(text).at(1), "thrust/system/cuda/detail/sort.h");
  EXPECT_TRUE(scan_directives("#define H <OTHER_ROOT/sort.h>\n#include H").computed_include);
}

TEST(Directives, TellsAMessageFromAUseOfThePath) {
  EXPECT_FALSE(scan_directives("fail(__FILE__,\n __LINE__);").names_own_path);
  EXPECT_TRUE(scan_directives("open(__FILE__); line = __LINE__;").names_own_path);
  EXPECT_TRUE(scan_directives("#define HERE __FILE__\n#define LINE __LINE__").names_own_path);
}

TEST(NvccCommand, SetsPathsAndHostFlagsApart) {
  const NvccCommand command = must(parse_nvcc_command(
      words("-c -c k.cu -I a,b -isystem=/s -O3 -arch sm_90 -DA=1 -Xcompiler '-fPIC',-march=native "
            "--compiler-bindir=g++ -lcuda --generate-dependencies-with-compile"),
      "/"));
  EXPECT_EQ(command.flags,
            (Words{"-c", "-O3", "-arch", "sm_90", "-DA=1", "-Xcompiler=-fPIC", "-lcuda"}));
  EXPECT_EQ(command.machine_flags, Words{"-march=native"});
  EXPECT_EQ(command.include_directories.at(2).path, "/s");
  EXPECT_EQ(command.host_compiler, "g++");
  EXPECT_EQ(command.depfile.path, "k.d");
  EXPECT_FALSE(command.device_code_has_paths);
  EXPECT_TRUE(must(parse_nvcc_command(words("-c k.cu -lineinfo"), "/")).device_code_has_paths);
}

TEST(CxxCommand, SetsPathsApartFromFlags) {
  const CxxCommand command = must(parse_cxx_command(
      words("k.cpp -D A=1 -O3 -march=native -shared -I inc -isystem/s -o k.so -lm -L/l -MMD")));
  EXPECT_EQ(command.flags, (Words{"-DA=1", "-O3"}));
  EXPECT_EQ(command.machine_flags, Words{"-march=native"});
  EXPECT_EQ(command.include_directories.at(1).path, "/s");
  EXPECT_EQ(command.library_directories, Words{"/l"});
  EXPECT_EQ(command.depfile.path, "k.d");
}

TEST(CxxCommand, RefusesWhatItDoesNotUnderstand) {
  for (const std::string extra : {"@flags",
                                  "other.cpp",
                                  "-fprofile-use",
                                  "-flto",
                                  "-save-temps",
                                  "-B/x",
                                  "-specs=x",
                                  "-S",
                                  "-Wl,--version-script=v",
                                  "-Wl,-T,x",
                                  "-Wa,-I.",
                                  "-DNOW=__TIME__",
                                  "-x assembler",
                                  "-I",
                                  "libx.so",
                                  "--sysroot=/",
                                  "-gsplit-dwarf",
                                  "-fsanitize=address",
                                  "-fplugin=x",
                                  "-static-libstdc++"}) {
    EXPECT_TRUE(fails(parse_cxx_command(words("k.cpp -shared " + extra)), Code::kUnsupported))
        << extra;
  }
}

TEST(Depfile, KeepsAwkwardPaths) {
  const Words files{"a b.cpp", "c#$d/é.h"};
  EXPECT_EQ(parse_depfile(format_depfile({"x"}, files, false)), files);
}

TEST(Diagnostics, ReadsGccNvrtcAndTheLinker) {
  const auto found = parse_diagnostics(
      "In file included from k.cpp:1:\n"
      "my dir/a:b.h:3:7: warning: unused variable 'x' [-Wunused-variable]\n"
      "    3 |   puts(\"k.cpp:1:1: error: no\");\n"
      "k.cu(12): warning #177-D: variable \"y\" was declared but never referenced\n"
      "k.cpp:(.text+0x5): undefined reference to `f()'\n"
      "cc1plus: fatal error: k.cpp: No such file or directory\n");
  Words lines;
  for (const Diagnostic& d : found) {
    lines.push_back(fmt::format("{}|{}|{}|{}|{}|{:.9}", static_cast<int>(d.severity), d.file,
                                d.line, d.column, d.option, d.message));
  }
  EXPECT_EQ(lines,
            (Words{"1|my dir/a:b.h|3|7|-Wunused-variable|unused va", "1|k.cu|12|0|#177-D|variable ",
                   "2||0|0||undefined", "2||0|0||k.cpp: No"}));
}

TEST(Preamble, EndsAtTheFirstThingThatCouldAffectAHeader) {
  const Preamble preamble = split_preamble("// c\r\n#include <a>\r\n\n#define X\n#include <b>\n");
  EXPECT_EQ(preamble.includes, "#include <a>\n");
  EXPECT_EQ(preamble.rest, "\n\n\n#define X\n#include <b>\n");
  EXPECT_EQ(split_preamble("// c \\\n#include <a>\n").includes, "");
}

std::string bundle() {
  return must(pack_cuda_bundle(
      13020, {{"sm_80", "80"}, {"sm_86", "86"}, {"sm_90a", "90a"}, {"compute_80", "ptx"}}));
}

TEST(Bundle, GivesTheBestCubinAndElsePtx) {
  EXPECT_EQ(must(select_image(bundle(), 80, 13020)), "80");
  EXPECT_EQ(must(select_image(bundle(), 89, 13020)), "86");
  EXPECT_EQ(must(select_image(bundle(), 90, 13020)), "90a");
  EXPECT_EQ(must(select_image(bundle(), 100, 13020)), "ptx");
  EXPECT_TRUE(fails(select_image(bundle(), 75, 13020), Code::kUnsupported, "runs on sm_75"));
}

TEST(Bundle, AnOlderDriverGetsACubinOrBothVersions) {
  EXPECT_EQ(must(select_image(bundle(), 86, 13000)), "86");
  for (const auto* version : {"CUDA 13.2", "CUDA 13.0"}) {
    EXPECT_TRUE(fails(select_image(bundle(), 100, 13000), Code::kUnsupported, version));
  }
  EXPECT_TRUE(fails(select_image(bundle(), 86, 12080), Code::kUnsupported, "CUDA 12.8"));
}

TEST(Bundle, AnyDamageIsRefused) {
  const std::string whole = bundle();
  for (std::size_t i = 0; i < whole.size(); ++i) {
    std::string flipped = whole;
    flipped[i] ^= 1;
    EXPECT_TRUE(fails(select_image(flipped, 80, 13020), Code::kCorrupt)) << i;
    EXPECT_TRUE(fails(select_image(whole.substr(0, i), 80, 13020), Code::kCorrupt)) << i;
  }
}

}  // namespace
}  // namespace stoker::compile
