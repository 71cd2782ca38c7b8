/// stoker-c++ takes the place of the C++ compiler, or goes in front of any compiler. If a cache key
/// can cover all that a command depends on, the output comes from the cache or the pool. Any other
/// command goes to the real compiler unchanged.

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "common/fd.h"
#include "services/client/compile/builder.h"
#include "services/client/compile/cxx_plan.h"
#include "services/client/compile/nvcc_plan.h"
#include "services/client/compile/output_file.h"
#include "services/client/compile/run_log.h"
#include "services/contracts/compile/real_compiler.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

/// This variable is set for the real compiler. If that turns out to run stoker-c++ again, the
/// result is an error and not an endless loop.
constexpr const char* kNested = "STOKER_CXX_NESTED";

/// `--help` prints this before the real compiler's own help.
constexpr std::string_view kHelp =
    R"(stoker-c++ takes GCC's command line, and builds through Stoker's cache and pool.
The real compiler is the first argument, which may be GCC, Clang or nvcc. Without one it
is $STOKER_CXX, or g++. With --stoker-key before all else, it prints the command's key and
its parts, or why it is not cached.

Example: stoker-c++ -O2 -c scale.cpp -o scale.o
Example: stoker-c++ nvcc -arch=sm_90 -c scale.cu -o scale.o

)";

void print(int descriptor, std::string_view text) {
  std::ignore = write_all(descriptor, bytes_of(text));
}

/// ccache and sccache know a compiler by its file, which here is the same whatever the real
/// compiler is, so they would serve one compiler's objects for another. They must get nothing to
/// store.
///
/// By default ccache preprocesses first. When that fails it replaces itself with the command as it
/// was given, which Stoker then caches under the right key. In its depend mode, and with sccache,
/// the build stops with this error.
Status check_parent_is_no_cache() {
  std::error_code unknown;
  const std::string parent =
      std::filesystem::read_symlink(fmt::format("/proc/{}/exe", ::getppid()), unknown).filename();
  if (parent == "ccache" || parent == "sccache") {
    return fail(Code::kUnsupported,
                "{0} cannot tell which compiler stoker-c++ stands for, and could serve another "
                "one's objects; take {0} out of the command, which Stoker caches by itself",
                parent);
  }
  return {};
}

/// One run of this program.
class Invocation {
 public:
  explicit Invocation(std::vector<std::string> arguments) : arguments_(std::move(arguments)) {}

  /// Returns the program's exit status.
  Result<int> run() {
    const std::string first = arguments_.empty() ? "" : arguments_.front();
    requester_.environment[kNested] = "1";
    // This and --stoker-precompile are private to the Python package of the same release.
    if (first == "--stoker-toolchain-digest") {
      STOKER_ASSIGN(const Digest digest, toolchain_digest(requester_));
      print(STDOUT_FILENO, digest.hex() + '\n');
      return 0;
    }
    if (first == "--stoker-key" || first == "--stoker-precompile") {
      arguments_.erase(arguments_.begin());
    }
    if (first == "--help" && arguments_.size() == 1) {
      print(STDOUT_FILENO, kHelp);
    }
    STOKER_TRY(take_compiler());
    if (first == "--stoker-key") {
      return print_key();
    }
    if (first == "--stoker-precompile") {
      return precompile();
    }
    if (is_query(arguments_)) {
      return run_real_compiler();
    }
    auto status = compile();
    append_to_run_log(status && *status == 0);
    return status;
  }

 private:
  /// Whether the first argument is a compiler, as for a launcher, and not an option or an input.
  bool starts_with_compiler() const {
    if (arguments_.empty() || arguments_[0].find_first_of("-@") == 0 ||
        is_named_like_input(arguments_[0])) {
      return false;
    }
    const auto program = compiler_named(requester_, arguments_[0]);
    return program ? ::access(program->c_str(), X_OK) == 0 : FileStamp::of(arguments_[0]).mode == 0;
  }

  /// Finds the real compiler, and takes it out of the arguments if it is among them.
  Status take_compiler() {
    // Under `stoker run` the compiler that a launcher is given may be this program too.
    while (!arguments_.empty() && Path(arguments_[0]).filename() == "stoker-c++") {
      arguments_.erase(arguments_.begin());
    }
    if (starts_with_compiler()) {
      STOKER_ASSIGN(compiler_.emplace_back(), compiler_named(requester_, arguments_[0]));
      arguments_.erase(arguments_.begin());
    } else {
      STOKER_ASSIGN(compiler_, real_compiler(requester_));
    }
    return {};
  }

  Result<int> print_key() {
    const auto cxx = plan_cxx(requester_, compiler_, arguments_);
    if (!cxx) {
      return within("this command is not cached", cxx.error());
    }
    const cache::Key key = cache_key_of(cxx->plan.spec, cxx->plan.headers, cxx->plan.libraries);
    std::string text = key.name + '\n';
    for (const auto& [name, value] : key.fields) {
      text += fmt::format("  {}: {}\n", name, value);
    }
    print(STDOUT_FILENO, text);
    return 0;
  }

  Result<int> precompile() {
    // The caller does not wait for this process, so have it end when the caller does.
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    STOKER_ASSIGN(CxxPlan cxx, plan_cxx(requester_, compiler_, arguments_));
    STOKER_TRY(builder_.precompile(std::move(cxx.plan)));
    return 0;
  }

  /// Plans the build, gets it from the cache or the pool, and writes the output files. If the
  /// command cannot be cached, or the pool cannot build it, this runs the real compiler.
  Result<int> compile() {
    [[maybe_unused]] const std::future<void> connecting = builder_.connect_early();
    const auto cxx = plan_cxx(requester_, compiler_, arguments_);
    if (!cxx) {
      artifact_.origin = BuildOrigin::kUnkeyed;
      return run_real_compiler();
    }
    auto fetched = builder_.fetch(cxx->plan, BuildPriority::kNormal, {});
    if (!fetched) {
      print(STDERR_FILENO, fetched.error().message);
      return 1;
    }
    artifact_ = *std::move(fetched);
    if (artifact_.origin == BuildOrigin::kLocal) {
      return run_real_compiler();
    }
    const CxxCommand& command = cxx->command;
    if (command.depfile.wanted) {
      STOKER_TRY(write_output(command.depfile.path, cxx->depfile(), false));
    }
    STOKER_TRY(write_output(command.output, artifact_.bytes, command.links));
    print(STDERR_FILENO, artifact_.log);
    return 0;
  }

  Result<int> run_real_compiler() {
    Environment environment = requester_.environment;
    if (is_nvcc(compiler_) && Path(requester_.variable("STOKER_CXX")).filename() != "nvcc") {
      // This program may rightly be nvcc's host compiler.
      environment.erase(kNested);
    }
    Command command{
        .arguments = compiler_, .environment = std::move(environment), .die_with_parent = true};
    append(command.arguments, arguments_);
    command.descriptors = streams_;
    STOKER_ASSIGN(const auto process, requester_.launcher.start(command));
    STOKER_ASSIGN(const ExitStatus status, process->wait(Deadline::never()));
    return status.shell_code();
  }

  /// Returns the standard streams that are open, for the real compiler to inherit. It must run
  /// before this process opens anything, which could take the number of a closed one.
  static std::map<int, int> open_streams() {
    std::map<int, int> streams;
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
      if (::fcntl(stream, F_GETFD) >= 0) {
        streams[stream] = stream;
      }
    }
    return streams;
  }

  /// The line is written in one call, so that the lines of parallel compiles do not mix.
  void append_to_run_log(bool succeeded) const {
    const Fd log =
        open_run_log(requester_.variable("STOKER_RUN_LOG"), requester_.variable("STOKER_RUN_ID"));
    if (!log) {
      return;
    }
    // These are in the order of `BuildOrigin`.
    constexpr std::array kResults{"hit", "built", "local", "passed"};
    const double seconds = to_seconds(SystemClock().now() - start_);
    const bool hit = artifact_.origin == BuildOrigin::kCache;
    print(log.get(),
          fmt::format(
              R"({{"kind":"cxx","result":"{}","seconds":{:.6f},"saved_seconds":{:.6f},)"
              R"("queue_wait_seconds":{:.6f},"queue_depth":{},"cache_error":{}}})"
              "\n",
              succeeded ? kResults.at(static_cast<std::size_t>(artifact_.origin)) : "failed",
              seconds, hit ? std::max(artifact_.compile_time.count() - seconds, 0.0) : 0.0,
              artifact_.queue_wait.count(), artifact_.queue_depth, builder_.saw_cache_trouble()));
  }

  Instant start_ = SystemClock().now();
  std::map<int, int> streams_ = open_streams();
  std::vector<std::string> compiler_;
  std::vector<std::string> arguments_;
  Builder builder_{Stack{}};
  Requester requester_ = builder_.requester();
  Artifact artifact_;
};

Status check_caller() {
  if (environment_variable(kNested)) {
    return fail(Code::kInvalidArgument,
                "the real compiler leads back to stoker-c++; set STOKER_CXX to the path of g++");
  }
  return check_parent_is_no_cache();
}

/// Exits without destructors. Closing the connections in order would add a tenth to a hit's time.
[[noreturn]] void exit_with(const Result<int>& status) {
  if (!status) {
    print(STDERR_FILENO, "stoker-c++: " + status.error().message + '\n');
  }
  std::_Exit(status ? *status : 1);
}

}  // namespace
}  // namespace stoker::compile

int main(int argc, char** argv) {
  using namespace stoker::compile;
  if (const stoker::Status allowed = check_caller(); !allowed) {
    exit_with(allowed.error());
  }
  Invocation invocation({argv + 1, argv + argc});
  exit_with(invocation.run());
}
