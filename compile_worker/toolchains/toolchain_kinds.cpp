#include "compile_worker/toolchains/toolchain_kinds.h"

#include <algorithm>
#include <array>

#include "compile_worker/toolchains/clang_toolchain.h"
#include "compile_worker/toolchains/gcc_toolchain.h"
#include "compile_worker/toolchains/glsl_toolchain.h"
#include "compile_worker/toolchains/nvcc_toolchain.h"
#include "compile_worker/toolchains/nvrtc_toolchain.h"
#include "compile_worker/toolchains/triton_toolchain.h"
#include "services/contracts/compile/gcc_installation.h"
#include "services/contracts/compile/glsl_installation.h"
#include "services/contracts/compile/nvcc_installation.h"
#include "services/contracts/compile/nvrtc_installation.h"
#include "services/contracts/compile/real_compiler.h"
#include "services/contracts/compile/triton_installation.h"

namespace stoker::compile {
namespace {

/// Constructs a `Made`. Each `metric` names a member of `ToolchainMetrics` to pass as a last
/// argument.
template <class Made, auto... metric>
std::shared_ptr<Toolchain> make(const WorkspaceContext& workspace_context,
                                Installation installation, TemporaryDirectory root,
                                [[maybe_unused]] const ToolchainMetrics& metrics) {
  return std::make_shared<Made>(workspace_context, std::move(installation), std::move(root),
                                *(metrics.*metric)...);
}

constexpr auto kKinds = std::to_array<ToolchainKind>({
    {.name = "gcc",
     .identify =
         [](Launcher& launcher, const Memo& memo, const ToolchainName& name) {
           return identify_gcc(launcher, memo, name.program, name.search_path);
         },
     .find_own = find_own_compiler,
     .make = make<GccToolchain, &ToolchainMetrics::precompiled_builds>},
    {.name = "clang",
     .identify =
         [](Launcher& launcher, const Memo& memo, const ToolchainName& name) {
           return identify_clang(launcher, memo, name.program, name.search_path);
         },
     .find_own = find_own_compiler,
     .make = make<ClangToolchain>},
    {.name = "nvcc",
     .identify = [](Launcher& launcher, const Memo& memo,
                    const ToolchainName& name) -> Result<Installation> {
       if (name.components.size() != 1) {
         return fail(Code::kInvalidArgument, "nvcc needs one host compiler");
       }
       STOKER_ASSIGN(const Installation gcc,
                     identify_gcc(launcher, memo, name.components[0], name.search_path));
       return identify_nvcc(launcher, memo, name.program, gcc);
     },
     .find_own = nullptr,
     .make = make<NvccToolchain>},
    {.name = "glsl",
     .identify =
         [](Launcher& launcher, const Memo& memo, const ToolchainName& name) {
           return identify_glsl(launcher, memo, name.program);
         },
     .find_own = [](const Requester& self) { return find_glsl(self, program_directory()); },
     .make = make<GlslToolchain>},
    {.name = "nvrtc",
     .identify =
         [](Launcher& launcher, const Memo& memo, const ToolchainName& name) {
           return identify_nvrtc(launcher, memo, program_directory() / "stoker-nvrtc",
                                 name.program);
         },
     .find_own = [](const Requester& self) { return find_nvrtc(self, program_directory()); },
     .make = make<NvrtcToolchain>},
    {.name = "triton",
     .identify = [](Launcher& launcher, const Memo& memo,
                    const ToolchainName& name) -> Result<Installation> {
       STOKER_ASSIGN(const TritonPaths paths, TritonPaths::of(name));
       return identify_triton(launcher, memo, paths);
     },
     .find_own = nullptr,
     .make = make<TritonToolchain, &ToolchainMetrics::warm_workers>},
});

}  // namespace

ToolchainMetrics::ToolchainMetrics(host::Metrics& metrics)
    : precompiled_builds(&metrics.counter("stoker_compile_precompiled_builds_total",
                                          "Builds that used a resident precompiled header.")),
      warm_workers(&metrics.gauge("stoker_compile_warm_workers",
                                  "Processes that have Triton loaded, busy or not.")) {}

Result<const ToolchainKind*> ToolchainKind::named(std::string_view name) {
  const auto* const kind = std::ranges::find(kKinds, name, &ToolchainKind::name);
  if (kind == kKinds.end()) {
    return fail(Code::kUnsupported, "this pool has no {} toolchain", name);
  }
  return kind;
}

}  // namespace stoker::compile
