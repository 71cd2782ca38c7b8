#include "stoker/compiler.h"

#include <algorithm>
#include <optional>

#include "common/files/temporary_directory.h"
#include "services/client/compile/builder.h"
#include "services/client/compile/cxx_plan.h"
#include "services/client/compile/glsl_plan.h"
#include "services/client/compile/nvrtc_plan.h"
#include "services/contracts/compile/cuda_bundle.h"
#include "services/contracts/compile/real_compiler.h"
#include "services/contracts/compile/string_list.h"

namespace stoker {
namespace compile {
namespace {

constexpr Bytes kLargestLocalOutput = gibibytes(4);

/// One call of `Compiler::build`. It checks the request, plans it for its target, and asks the
/// cache and the pool. If they cannot help, it runs the compiler itself.
class BuildCall {
 public:
  BuildCall(Builder& builder, BuildRequest request, TemporaryDirectory scratch)
      : builder_(builder),
        request_(std::move(request)),
        scratch_(std::move(scratch)),
        requester_(builder.requester()),
        wait_limit_{
            Deadline::after(from_seconds(std::chrono::duration<double>(request_.timeout).count())),
            request_.stop} {}

  Result<Artifact> run() {
    STOKER_TRY(check_target(request_.target));
    const bool vulkan = request_.target == "vulkan";
    const bool cuda = request_.target != "cpu" && !vulkan;
    if (!cuda && !request_.name_expressions.empty()) {
      return fail(Code::kInvalidArgument, "name expressions need a CUDA target");
    }
    if (request_.path.ends_with(".py")) {
      return fail(Code::kInvalidArgument,
                  "{} is Python; to build Triton kernels, run it with `stoker run`", request_.path);
    }
    STOKER_TRY(lay_out_files());
    if (vulkan) {
      return build_glsl();
    }
    return cuda ? build_cuda() : build_cpu();
  }

 private:
  /// Writes a source and headers that were given in memory to a new directory, where the build then
  /// runs.
  Status lay_out_files() {
    if (!request_.source) {
      STOKER_TRY(local_file_system().info(requester_.directory / request_.path));
      if (request_.path.starts_with('-') || request_.path.starts_with('@')) {
        // Keep the compiler from taking the path for an option or a response file.
        request_.path.insert(0, "./");
      }
      if (request_.headers.empty()) {
        return {};
      }
      return fail(Code::kInvalidArgument, "headers in memory need the source in memory too");
    }
    request_.headers[request_.path] = *request_.source;
    for (const auto& [name, text] : request_.headers) {
      if (name.empty() || name.find_first_of("/-@") == 0 || name.find('\0') != std::string::npos ||
          ("/" + name + "/").find("/../") != std::string::npos) {
        return fail(Code::kInvalidArgument,
                    "\"{}\" cannot name text in memory; use a relative path such as kernel.cpp",
                    name);
      }
      STOKER_TRY(scratch_.write(Path("text") / name, text));
    }
    make_option_paths_absolute();
    if (request_.headers.size() > 1) {
      request_.options.emplace_back("-I.");
    }
    requester_.directory = scratch_.path() / "text";
    return {};
  }

  /// The build is about to move to another directory, which would change what relative paths mean.
  void make_option_paths_absolute() {
    std::vector<std::string>& options = request_.options;
    for (std::size_t i = 0; i < options.size(); ++i) {
      for (const std::string flag : {"-I", "-L", "-isystem", "-iquote", "-idirafter"}) {
        if (options[i] == flag && i + 1 < options.size()) {
          options[i + 1] = requester_.directory / options[i + 1];
        } else if (options[i].starts_with(flag)) {
          options[i] = flag + (requester_.directory / options[i].substr(flag.size())).native();
        }
      }
    }
  }

  Result<Artifact> build_cpu() {
    STOKER_ASSIGN(std::vector<std::string> command, real_compiler(requester_));
    const bool is_c = request_.path.ends_with(".c") &&
                      std::ranges::none_of(request_.options, [](const std::string& word) {
                        return word.starts_with("-std=c++") || word.starts_with("-std=gnu++");
                      });
    std::vector<std::string> arguments{"-O2", is_c ? "-std=gnu17" : "-std=c++20", "-march=native"};
    append(arguments, {"-fPIC", "-shared", "-x", is_c ? "c" : "c++", request_.path});
    // Objects and libraries among the options are for the linker, so end the `-x` above. This is
    // added only if there are some, because GCC warns about a `-x` that no file follows.
    if (std::ranges::any_of(request_.options, [](const std::string& word) {
          return word.ends_with(".o") || word.ends_with(".a") || word.ends_with(".so");
        })) {
      append(arguments, {"-x", "none"});
    }
    append(arguments, request_.options);
    append(arguments, {"-o", output()});
    auto cxx = plan_cxx(requester_, command, arguments);
    if (cxx && request_.source) {
      // The scratch directory is about to go, and its name would make each output different.
      for (auto& [number, folder] : cxx->plan.debug_folders) {
        if (folder.starts_with(requester_.directory.native())) {
          folder.replace(0, requester_.directory.native().size(), ".");
        }
      }
    }
    append(command, arguments);
    return build(cxx ? Result<BuildPlan>(cxx->plan) : cxx.error(), std::move(command), false);
  }

  Result<Artifact> build_cuda() {
    STOKER_ASSIGN(const Installation nvrtc, find_nvrtc(requester_, builder_.programs()));
    const std::vector<std::string> flags = nvrtc_flags(nvrtc, request_);
    std::vector<std::string> command{nvrtc.driver, nvrtc.name.program, output(), request_.path};
    append(command, flags);
    return build(plan_nvrtc(requester_, nvrtc, flags, request_.path), std::move(command), true);
  }

  Result<Artifact> build_glsl() {
    STOKER_ASSIGN(const auto options, GlslOptions::parse(request_.options));
    STOKER_ASSIGN(const Installation glsl, find_glsl(requester_, builder_.programs()));
    std::vector<std::string> command{glsl.driver, output(), request_.path};
    append(command, request_.options);
    return build(plan_glsl(requester_, glsl, options, request_.path), std::move(command), false);
  }

  /// Gets the artifact by `plan` if possible, and otherwise by running `command` here.
  /// `writes_product` says that the command's output is a packed `Product`, and not the bytes
  /// alone.
  Result<Artifact> build(const Result<BuildPlan>& plan, std::vector<std::string> command,
                         bool writes_product) {
    Artifact artifact;
    if (plan) {
      STOKER_ASSIGN(artifact, builder_.fetch(*plan, request_.priority, wait_limit_));
      if (artifact.origin != BuildOrigin::kLocal) {
        return artifact;
      }
    } else {
      artifact.origin = BuildOrigin::kUnkeyed;
      artifact.reason = plan.error().message;
    }
    const Instant start = SystemClock().now();
    STOKER_ASSIGN(CompilerRun run,
                  run_compiler(requester_.launcher,
                               {.arguments = std::move(command), .directory = requester_.directory},
                               wait_limit_, kMaxFileSize));
    if (!run.status.success()) {
      return Error{Code::kCompileError,
                   run.log.empty() ? "the compiler ended with " + run.status.describe() : run.log};
    }
    artifact.compile_time = SystemClock().now() - start;
    artifact.log = std::move(run.log);
    STOKER_ASSIGN(artifact.bytes, read_file(local_file_system(), output(), kLargestLocalOutput));
    if (writes_product) {
      STOKER_ASSIGN(Product product, unpack_product(artifact.bytes));
      artifact.bytes = std::move(product.bytes);
      artifact.lowered_names = std::move(product.lowered_names);
    }
    return artifact;
  }

  std::string output() const { return scratch_.path() / "output"; }

  Builder& builder_;
  BuildRequest request_;
  TemporaryDirectory scratch_;
  Requester requester_;
  WaitLimit wait_limit_;
};

}  // namespace
}  // namespace compile

Compiler::Compiler(const Stack& stack) : builder_(std::make_shared<compile::Builder>(stack)) {}

Result<Artifact> Compiler::build(const BuildRequest& request) const {
  STOKER_ASSIGN(auto scratch, TemporaryDirectory::create());
  return compile::BuildCall(*builder_, request, std::move(scratch)).run();
}

std::future<Result<Artifact>> Compiler::build_async(BuildRequest request) const {
  return std::async(std::launch::async,
                    [self = *this, request = std::move(request)] { return self.build(request); });
}

}  // namespace stoker
