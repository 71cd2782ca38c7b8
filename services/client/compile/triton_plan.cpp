#include "services/client/compile/triton_plan.h"

namespace stoker::compile {

Result<Plan> plan_triton(const Requester& requester, const TritonPaths& paths,
                         TritonKernel kernel) {
  if (kernel.ir.size() > kMaxFileSize.count) {
    return fail(Code::kUnsupported, "its IR is larger than {}", kMaxFileSize);
  }
  STOKER_ASSIGN(const Installation triton,
                survey_triton(requester.launcher, requester.memo, paths));
  Plan plan;
  plan.directory = requester.directory;
  for (std::size_t i = 0; i < kernel.libraries.size(); ++i) {
    const Path file = requester.directory / kernel.libraries[i];
    STOKER_ASSIGN(const Digest digest, requester.memo.digest_of_file(file));
    plan.libraries[std::to_string(i)] = digest;
    plan.whole_files[digest] = file;
  }
  Job& job = plan.job;
  job.toolchain = triton.name;
  job.flags = std::move(kernel.flags);
  job.source_path = fmt::format("{}/{}", kSourceDirectory, kernel.name);
  job.source_text = std::move(kernel.ir);
  job.headers = Digest::of(pack_manifest(plan.headers));
  job.libraries = Digest::of(pack_manifest(plan.libraries));
  return plan;
}

}  // namespace stoker::compile
