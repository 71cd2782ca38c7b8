#include "services/client/compile/glsl_plan.h"

#include "services/contracts/compile/normal_path.h"

namespace stoker::compile {

Result<BuildPlan> plan_glsl(const Requester& requester, const Installation& glsl,
                            const GlslOptions& options, const std::string& source) {
  BuildPlan plan;
  plan.directory = requester.directory;
  plan.spec.toolchain = glsl.name;
  plan.spec.flags = options.flags;
  HeaderQuery query;
  query.directory = requester.directory;
  for (const std::string& directory : options.include_directories) {
    STOKER_TRY(plan.add_include_directory("-I", normalise(requester.directory, directory), query));
  }
  STOKER_TRY(plan.add_source(source, query));
  STOKER_TRY(plan.finish(query, requester.memo));
  return plan;
}

}  // namespace stoker::compile
