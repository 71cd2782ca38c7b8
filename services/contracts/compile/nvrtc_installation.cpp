#include "services/contracts/compile/nvrtc_installation.h"

#include <glob.h>

#include <algorithm>
#include <optional>

#include "common/text.h"
#include "services/contracts/compile/normal_path.h"
#include "services/contracts/compile/nvrtc_headers.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

/// Returns the last path in sorted order that matches the glob `pattern` under `base`. Among
/// versioned names that is the newest. Wildcards in `base` are taken literally.
std::optional<Path> last_match(const Path& base, std::string_view pattern) {
  std::string escaped;
  for (const char c : base.native()) {
    escaped.append(c == '/' ? "" : "\\").push_back(c);
  }
  glob_t found{};
  std::optional<Path> match;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): only tilde expansion is unsafe.
  if (::glob(fmt::format("{}/{}", escaped, pattern).c_str(), 0, nullptr, &found) == 0) {
    match = found.gl_pathv[found.gl_pathc - 1];
  }
  ::globfree(&found);
  return match;
}

}  // namespace

Result<Installation> identify_nvrtc(Launcher& launcher, const Memo& memo, const Path& runner,
                                    const Path& library) {
  Installation nvrtc;
  nvrtc.name = {.kind = "nvrtc", .digest = {}, .program = library, .search_path = ""};
  nvrtc.driver = runner;
  return memoize_installation(
      memo, nvrtc, [&](Installation& found, FileDependencies& dependencies) -> Status {
        const Path directory = library.parent_path();
        dependencies.watch(directory);
        Hasher hasher;
        for (const Path& file :
             {library, last_match(directory, "libnvrtc-builtins.so.*").value_or(library)}) {
          STOKER_ASSIGN(const Digest digest, dependencies.watch_and_digest(file));
          hasher.field(digest);
          found.files.push_back(file);
        }
        for (const auto& [name, text] : nvrtc_standard_headers()) {
          hasher.field(name).field(text);
        }
        found.name.digest = hasher.finish();
        dependencies.watch(runner);
        STOKER_ASSIGN(const auto libraries, libraries_of(launcher, runner, library));
        append(found.files, libraries);
        found.files.push_back(runner);
        for (const char* place : {"../include", "../include/cccl", "../../cuda_runtime/include",
                                  "../../cuda_cccl/include"}) {
          if (dependencies.watch(directory / place).is_directory()) {
            found.include_directories.push_back(normalise("/", directory / place));
          }
        }
        return {};
      });
}

Result<Path> find_nvrtc_library(const Requester& requester, const Path& programs) {
  if (const std::string named = requester.variable("STOKER_NVRTC"); !named.empty()) {
    return requester.directory / named;
  }
  constexpr std::string_view kToolkit = "lib64/libnvrtc.so.[0-9][0-9]";
  constexpr std::string_view kWheel = "lib/python3*/*-packages/nvidia/*/lib/libnvrtc.so.[0-9][0-9]";
  const std::initializer_list<std::pair<Path, std::string_view>> places{
      {requester.variable("CUDA_HOME"), kToolkit},
      {requester.variable("CUDA_PATH"), kToolkit},
      {"/usr/local/cuda", kToolkit},
      {"/usr/lib", "*-linux-gnu/libnvrtc.so.[0-9][0-9]"},
      {programs.parent_path(), kWheel},
      {programs.parent_path().parent_path(), "nvidia/*/lib/libnvrtc.so.[0-9][0-9]"},
      {requester.variable("VIRTUAL_ENV"), kWheel},
      {requester.variable("CONDA_PREFIX"), kWheel}};
  for (const auto& [base, pattern] : places) {
    if (const auto match = base.empty() ? std::nullopt : last_match(base, pattern)) {
      return *match;
    }
  }
  return fail(Code::kNotFound,
              "cannot find NVRTC; install the CUDA toolkit or the nvidia-cuda-nvrtc wheel, or set "
              "STOKER_NVRTC to the path of libnvrtc.so");
}

Result<Installation> find_nvrtc(const Requester& requester, const Path& programs) {
  const std::string search = fmt::format("{}:{}", programs, requester.variable("PATH"));
  STOKER_ASSIGN(const Path runner, find_program("stoker-nvrtc", search));
  STOKER_ASSIGN(const Path library, find_nvrtc_library(requester, runner.parent_path()));
  return identify_nvrtc(requester.launcher, requester.memo, requester.directory / runner, library);
}

Result<bool> nvrtc_supports(Launcher& launcher, const Installation& nvrtc, int capability) {
  STOKER_ASSIGN(const std::string listing,
                query_program(launcher, {.arguments = {nvrtc.driver, nvrtc.name.program,
                                                       "--list-capabilities"}}));
  return std::ranges::count(split(listing, '\n'), std::to_string(capability)) != 0;
}

}  // namespace stoker::compile
