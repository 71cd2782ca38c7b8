#include "services/client/compile/triton_plan.h"

namespace stoker::compile {

Result<BuildPlan> plan_triton(const Requester& requester, const TritonPaths& paths,
                              TritonKernel kernel) {
  if (kernel.ir.size() > kMaxFileSize.count) {
    return fail(Code::kUnsupported, "its IR is larger than {}", kMaxFileSize);
  }
  STOKER_ASSIGN(const Installation triton,
                identify_triton(requester.launcher, requester.memo, paths));
  BuildPlan plan;
  plan.directory = requester.directory;
  for (std::size_t i = 0; i < kernel.libraries.size(); ++i) {
    const Path file = requester.directory / kernel.libraries[i];
    STOKER_ASSIGN(const Digest digest, requester.memo.digest_of_file(file));
    plan.libraries[std::to_string(i)] = digest;
    plan.whole_files[digest] = file;
  }
  BuildSpec& spec = plan.spec;
  spec.toolchain = triton.name;
  spec.flags = std::move(kernel.flags);
  spec.source_path = fmt::format("{}/{}", kSourceDirectory, kernel.name);
  spec.source_text = std::move(kernel.ir);
  spec.headers = Digest::of(pack_manifest(plan.headers));
  spec.libraries = Digest::of(pack_manifest(plan.libraries));
  return plan;
}

}  // namespace stoker::compile
