/// stoker-glsl OUTPUT SOURCE [OPTION]...
///
/// Compiles one GLSL compute shader to SPIR-V with the glslang library. Unlike glslangValidator, it
/// searches for headers and words its messages as a C compiler does. The client relies on the first
/// to compute cache keys, and on the second to parse diagnostics. The pool and the client run this
/// program; it is not for users.

#include <glslang/Public/ResourceLimits.h>
#include <glslang/Public/ShaderLang.h>
#include <glslang/SPIRV/GlslangToSpv.h>

#include <algorithm>
#include <cstdio>
#include <deque>
#include <utility>

#include "common/files/file_system.h"
#include "common/text.h"
#include "services/contracts/compile/build_spec.h"
#include "services/contracts/compile/glsl_options.h"
#include "services/contracts/compile/memo.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

constexpr std::size_t kDeepestInclude = 200;
constexpr int kGlslVersion = 450;
constexpr int kVulkanDialect = 100;

Result<std::string> read_text(const Path& path) {
  STOKER_ASSIGN(const std::string text, read_file(local_file_system(), path, kMaxFileSize));
  // Add a newline, in case the file ends in the middle of a comment or a directive.
  return std::string(without_byte_order_mark(text)) + '\n';
}

/// Finds headers for glslang. For `#include "name"`, glslang calls `includeLocal`, and if that
/// fails, `includeSystem`. For `#include <name>` it calls only the second.
class Includer final : public glslang::TShader::Includer {
 public:
  explicit Includer(const std::vector<std::string>& directories) : directories_(directories) {}

  IncludeResult* includeLocal(const char* name, const char* includer, std::size_t depth) override {
    IncludeResult* const found = open(Path(includer).parent_path() / name, depth);
    refused_ = found != nullptr && found->headerName.empty() ? found : nullptr;
    return found;
  }

  IncludeResult* includeSystem(const char* name, const char* /*includer*/,
                               std::size_t depth) override {
    if (refused_ != nullptr) {
      return std::exchange(refused_, nullptr);
    }
    for (const Path directory : directories_) {
      if (IncludeResult* found = open(directory / name, depth)) {
        return found;
      }
    }
    return nullptr;
  }

  void releaseInclude(IncludeResult* /*result*/) override {}

 private:
  IncludeResult* open(const Path& path, std::size_t depth) {
    if (!FileStamp::of(path).is_file()) {
      return nullptr;
    }
    const auto text = depth > kDeepestInclude
                          ? fail(Code::kCompileError, "#include nests too deeply")
                          : read_text(path);
    // glslang takes a result with an empty name as an error, and its text as the message.
    const std::string& kept = texts_.emplace_back(text ? *text : text.error().message);
    return &results_.emplace_back(text ? path.native() : "", kept.data(), kept.size(), nullptr);
  }

  const std::vector<std::string>& directories_;
  std::deque<std::string> texts_;
  std::deque<IncludeResult> results_;
  /// The error for a local header that exists but cannot be used. glslang ignores that error and
  /// calls `includeSystem`, which must repeat it, and not find some other file of the same name.
  IncludeResult* refused_ = nullptr;
};

/// Prints glslang's log in GCC's style. For example, "ERROR: a.comp:3: 'x' : undeclared" becomes
/// "a.comp:3: error: 'x' : undeclared".
void print_log(std::string_view log, const std::string& source) {
  for (std::string_view line : split(log, '\n')) {
    std::string_view severity = line.starts_with("WARNING: ") ? "warning" : "error";
    const std::size_t label = line.find(": ");
    if (label == std::string_view::npos || line.find("compilation errors.") != std::string::npos ||
        line.find("'' : compilation terminated") != std::string::npos) {
      continue;
    }
    line = trim(line.substr(label + 2));
    if (line.find("'#include' : Could not process") != std::string_view::npos) {
      severity = "fatal error";
    }
    std::string_view place = source;
    for (auto end = line.find(": "); end != std::string::npos; end = line.find(": ", end + 1)) {
      const std::size_t colon = line.substr(0, end).find_last_not_of("0123456789");
      if (colon != std::string_view::npos && colon + 1 < end && line[colon] == ':') {
        place = line.substr(0, end);
        line.remove_prefix(end + 2);
        break;
      }
    }
    fmt::print(stderr, "{}: {}: {}\n", place, severity, line);
  }
}

void set_target(glslang::TShader& shader, int vulkan_minor) {
  constexpr std::array kSpirv{glslang::EShTargetSpv_1_3, glslang::EShTargetSpv_1_5,
                              glslang::EShTargetSpv_1_6};
  constexpr std::array kVulkan{glslang::EShTargetVulkan_1_1, glslang::EShTargetVulkan_1_2,
                               glslang::EShTargetVulkan_1_3};
  const auto index = static_cast<std::size_t>(vulkan_minor - 1);
  shader.setEnvInput(glslang::EShSourceGlsl, EShLangCompute, glslang::EShClientVulkan,
                     kVulkanDialect);
  shader.setEnvClient(glslang::EShClientVulkan, kVulkan.at(index));
  shader.setEnvTarget(glslang::EShTargetSpv, kSpirv.at(index));
}

/// Returns false if the source has errors, after printing them.
Result<bool> run(const std::vector<std::string>& arguments) {
  if (arguments.size() < 2) {
    return fail(Code::kInvalidArgument, "this is a part of `stoker build --target vulkan`");
  }
  const std::string& source = arguments[1];
  STOKER_ASSIGN(const auto options, GlslOptions::parse({arguments.begin() + 2, arguments.end()}));
  STOKER_ASSIGN(const std::string text, read_text(source));
  const std::string preamble =
      "#extension GL_GOOGLE_include_directive : enable\n" + options.macro_directives;

  glslang::InitializeProcess();
  glslang::TShader shader(EShLangCompute);
  const char* const start = text.data();
  const char* const name = source.c_str();
  const auto length = static_cast<int>(text.size());
  shader.setStringsWithLengthsAndNames(&start, &length, &name, 1);
  shader.setPreamble(preamble.c_str());
  set_target(shader, options.vulkan_minor);

  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): it is a mask.
  const auto rules = static_cast<EShMessages>(EShMsgSpvRules | EShMsgVulkanRules);
  Includer includer(options.include_directories);
  const bool parsed =
      shader.parse(GetDefaultResources(), kGlslVersion, ENoProfile, false, false, rules, includer);
  print_log(shader.getInfoLog(), source);
  if (!parsed) {
    return false;
  }
  glslang::TProgram program;
  program.addShader(&shader);
  const bool linked = program.link(rules);
  print_log(program.getInfoLog(), source);
  if (!linked) {
    return false;
  }
  std::vector<unsigned> words;
  glslang::GlslangToSpv(*program.getIntermediate(EShLangCompute), words);
  STOKER_TRY(local_file_system().replace(arguments[0], std::as_bytes(std::span(words)),
                                         Durability::kUnsynced));
  return true;
}

}  // namespace
}  // namespace stoker::compile

int main(int argc, char** argv) {
  const stoker::Result<bool> built = stoker::compile::run({argv + 1, argv + argc});
  if (!built) {
    fmt::print(stderr, "stoker-glsl: {}\n", built.error().message);
  }
  return built && *built ? 0 : 1;
}
