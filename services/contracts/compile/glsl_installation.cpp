#include "services/contracts/compile/glsl_installation.h"

namespace stoker::compile {

Result<Installation> identify_glsl(Launcher& launcher, const Memo& memo, const Path& program) {
  Installation glsl;
  glsl.name = {.kind = "glsl", .digest = {}, .program = program, .search_path = ""};
  glsl.driver = program;
  return memoize_installation(
      memo, glsl, [&](Installation& found, FileDependencies& dependencies) -> Status {
        dependencies.watch(program);
        STOKER_ASSIGN(found.files, libraries_of(launcher, program));
        found.files.push_back(program);
        Hasher hasher;
        for (const std::string& file : found.files) {
          STOKER_ASSIGN(const Digest digest, dependencies.watch_and_digest(file));
          hasher.field(digest);
        }
        found.name.digest = hasher.finish();
        return {};
      });
}

Result<Installation> find_glsl(const Requester& requester, const Path& programs) {
  const std::string search = fmt::format("{}:{}", programs, requester.variable("PATH"));
  STOKER_ASSIGN(const Path program, find_program("stoker-glsl", search));
  return identify_glsl(requester.launcher, requester.memo, requester.directory / program);
}

}  // namespace stoker::compile
