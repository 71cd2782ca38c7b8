#include "services/cli/doctor.h"

#include <dlfcn.h>
#include <fmt/ranges.h>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/text.h"
#include "common/version.h"
#include "services/cli/commands/commands.h"
#include "services/cli/json.h"
#include "services/cli/progress.h"
#include "services/cli/readings.h"
#include "services/contracts/compile/nvrtc_installation.h"
#include "services/contracts/device/cuda_driver.h"

namespace stoker::cli {
namespace {

struct Finding {
  std::string name;
  std::string detail;
  /// What the user should do. It is empty if all is well.
  std::string mend{};
};

std::string_view last_line(std::string_view text) {
  text = trim(text);
  return text.substr(text.rfind('\n') + 1);
}

/// What the daemon would print for `--print-config`, were a job to start it now.
Result<std::string> config_of(Daemon daemon) {
  const std::string places =
      fmt::format("{}:{}", program_directory(), environment_variable("PATH").value_or("/usr/bin"));
  STOKER_ASSIGN(const Path program,
                find_program(fmt::format("stoker-{}", name_of(daemon)), places));
  STOKER_ASSIGN(
      const Output run,
      capture(local_launcher(), {.arguments = {program, "--print-config"}}, Deadline::after(20s)));
  if (!run.status.success()) {
    return fail(Code::kInvalidArgument, "{}", last_line(run.err));
  }
  return run.out;
}

Result<Bytes> budget_of(const Reading& stager) {
  if (!stager.metrics.empty()) {
    return Bytes{static_cast<std::uint64_t>(stager.sum("stoker_stager_memory_budget_bytes"))};
  }
  constexpr std::string_view kStart = "\nmemory_budget = \"";
  STOKER_ASSIGN(std::string config, config_of(Daemon::kStager));
  config.erase(0, config.find(kStart) + kStart.size());
  return parse_bytes(config.substr(0, config.find('"')));
}

/// Whether the process has CAP_IPC_LOCK, which lifts the memlock limit. The capability counts only
/// in the initial user namespace, and so not in a rootless container.
bool may_lock_anything(pid_t pid) {
  constexpr ino_t kFirstUserNamespace = 0xEFFFFFFD;
  struct stat space{};
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, pid};
  std::array<__user_cap_data_struct, 2> sets{};
  return ::syscall(SYS_capget, &header, sets.data()) == 0 &&
         (sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0 &&
         ::stat(fmt::format("/proc/{}/ns/user", pid).c_str(), &space) == 0 &&
         space.st_ino == kFirstUserNamespace;
}

/// Checks the memlock limit of the stager that is running, or else of one that this process would
/// start.
Finding check_memlock(const Home& home, const Reading& stager) {
  const Result<Bytes> budget = budget_of(stager);
  if (!budget) {
    return {"memlock", "not checked, since the stager cannot start"};
  }
  // The pid comes from the lock, because that is numbered as this process sees it. The one that the
  // stager reports may be from another pid namespace.
  const pid_t pid = home.endpoint(Daemon::kStager).holder().value_or(::getpid());
  rlimit limit{};
  if (pid <= 0 || ::prlimit(pid, RLIMIT_MEMLOCK, nullptr, &limit) != 0) {
    return {"memlock", "not checked, since the stager runs in another container"};
  }
  if (limit.rlim_max >= budget->count || may_lock_anything(pid)) {
    return {"memlock", fmt::format("the stager may lock all of its {}", *budget)};
  }
  return {
      "memlock",
      fmt::format("the stager may lock {} of its {}, so checkpoints in memory can be swapped out",
                  Bytes{limit.rlim_max}, *budget),
      home.uses_system(Daemon::kStager)
          ? "raise the limit of the container that systemd runs in (Docker: --ulimit memlock=-1)"
          : "run it as stoker-stager@USER.service; or set `memlock unlimited` in "
            "/etc/security/limits.conf (Docker: --ulimit memlock=-1), log in again, and run "
            "`stoker down`"};
}

Status try_bubblewrap() {
  STOKER_ASSIGN(
      const Output trial,
      capture(local_launcher(),
              {.arguments = {"bwrap", "--unshare-all", "--ro-bind", "/", "/", "/bin/true"}},
              Deadline::after(20s)));
  if (!trial.status.success()) {
    return fail(Code::kUnsupported, "{}", trim(trial.err));
  }
  return {};
}

/// Checks the sandbox of the pool that is running, or else of one that this process would start.
Finding check_sandbox(const Home& home, const Reading& pool) {
  const bool is_running = !pool.metrics.empty();
  const Status trial = try_bubblewrap();
  if (is_running ? pool.sum("stoker_compile_sandboxed") > 0 : trial.ok()) {
    return {"sandbox", "compilers run under bubblewrap"};
  }
  const char* const restart = home.uses_system(Daemon::kCompile)
                                  ? "run `systemctl restart stoker-compile`"
                                  : "run `stoker down`";
  return {"sandbox",
          "compilers have no sandbox, so a build can read files that its key leaves out: " +
              (trial ? "the pool could not make one when it started" : trial.error().message),
          trial ? restart
                : fmt::format("install bubblewrap, allow unprivileged user namespaces, and {}",
                              restart)};
}

/// Returns NVRTC's version in the form that the CUDA driver uses for its own: 12040 for 12.4.
Result<int> find_nvrtc_version() {
  const compile::Requester self{local_launcher(), compile::Memo({}), current_environment(),
                                std::filesystem::current_path()};
  STOKER_ASSIGN(const Path path, compile::find_nvrtc_library(self, program_directory()));
  void* const library = ::dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  auto* const version = reinterpret_cast<int (*)(int*, int*)>(
      library != nullptr ? ::dlsym(library, "nvrtcVersion") : nullptr);
  int major = 0;
  int minor = 0;
  if (version == nullptr || version(&major, &minor) != 0) {
    return fail(Code::kUnavailable, "{} cannot be loaded as NVRTC", path);
  }
  return (major * 1000) + (minor * 10);
}

bool has_nvidia_driver() { return ::dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) != nullptr; }

/// A host with no GPU needs no NVRTC, unless the user has named one.
Finding check_nvrtc(const Result<int>& toolkit) {
  if (toolkit) {
    return {"nvrtc", "CUDA " + cuda::version_name(*toolkit)};
  }
  const std::string& why = toolkit.error().message;
  const bool is_wanted = has_nvidia_driver() || environment_variable("STOKER_NVRTC");
  return {"nvrtc", why.substr(0, why.find(';')) + ", so CUDA C++ kernels cannot be built",
          !is_wanted ? ""
                     : "install the CUDA toolkit or the nvidia-cuda-nvrtc wheel, or set "
                       "STOKER_NVRTC to the path of libnvrtc.so"};
}

Finding check_driver(const Result<int>& toolkit) {
  if (!has_nvidia_driver()) {
    return {"driver", "there is no NVIDIA driver, so only the CPU is used"};
  }
  if (const Status loaded = cuda::load_driver(); !loaded) {
    return {"driver", loaded.error().message, "see what `nvidia-smi` says"};
  }
  const int version = cuda::driver().version;
  if (!toolkit || version >= *toolkit) {
    return {"driver", "for CUDA " + cuda::version_name(version)};
  }
  return {
      "driver",
      fmt::format("the driver is for CUDA {} and NVRTC is {}, so it cannot load that one's {}",
                  cuda::version_name(version), cuda::version_name(*toolkit),
                  version / 1000 < *toolkit / 1000 ? "kernels" : "PTX"),
      fmt::format("upgrade the driver, or set STOKER_NVRTC to the libnvrtc.so of CUDA {} or older",
                  cuda::version_name(version))};
}

/// Only PyTorch can say what its compiler would do.
std::vector<Finding> check_torch() {
  const ProgressLine progress("trying PyTorch's compiler");
  Command command{.arguments = {python_program(), "-m", "stoker._doctor"},
                  .environment = current_environment()};
  // Without this, a torch.py in the current folder would be imported in PyTorch's place.
  (*command.environment)["PYTHONSAFEPATH"] = "1";
  const auto run = capture(local_launcher(), command, Deadline::after(5min));
  const Json report = Json::parse(run ? last_line(run->out) : "", nullptr, false);
  if (!report.is_array()) {
    return {{"torch",
             fmt::format("{} cannot use Stoker: {}", python_program(),
                         last_line(run ? run->err : run.error().message)),
             "activate the environment that jobs run in, and `pip install` Stoker's wheel there"}};
  }
  std::vector<Finding> findings;
  for (const Json& finding : report) {
    findings.push_back({finding.at(0), finding.at(1), finding.at(2)});
  }
  return findings;
}

Finding check_daemon(const Home& home, Daemon daemon, const Reading& reading) {
  const std::string name(name_of(daemon));
  const bool is_system = home.uses_system(daemon);
  const std::string see_log = is_system ? fmt::format("see `journalctl -u 'stoker-{}*'`", name)
                                        : fmt::format("see {}", home.log_file(daemon));
  if (reading.pid == 0 && !is_system) {
    const Result<std::string> config = config_of(daemon);
    return config ? Finding{name, "not running; a job starts it"}
                  : Finding{name, "it cannot start: " + config.error().message,
                            config.error().code == Code::kInvalidArgument ? "correct the config"
                                                                          : "install Stoker again"};
  }
  if (!reading.problem.empty()) {
    return {name, reading.problem, see_log};
  }
  if (const auto warnings = warnings_of(reading); !warnings.empty()) {
    const bool awaits_restart = !reading.outdated.empty() || !reading.keys_awaiting_restart.empty();
    return {name, fmt::to_string(fmt::join(warnings, "; ")),
            is_system && awaits_restart ? "run `systemctl restart stoker.target`" : see_log};
  }
  if (reading.version != kVersion) {
    return {
        name, fmt::format("it is version {}, and this is {}", reading.version, kVersion),
        is_system ? "upgrade it, and run `systemctl restart stoker.target`" : "run `stoker down`"};
  }
  return {name, "healthy"};
}

}  // namespace

Result<int> doctor(bool as_json) {
  STOKER_ASSIGN(const Home home, own_home());
  Json checks = Json::array();
  bool all_well = true;
  const auto report = [&](const Finding& finding) {
    const bool ok = finding.mend.empty();
    all_well = all_well && ok;
    checks.push_back({{"name", finding.name},
                      {"ok", ok},
                      {"detail", finding.detail},
                      {"mend", ok ? Json() : Json(finding.mend)}});
    if (!as_json) {
      fmt::print("{:<8}{:<9} {}\n", ok ? "ok" : "PROBLEM", finding.name, printable(finding.detail));
      fmt::print("{}", ok ? "" : fmt::format("{:<18}To mend: {}\n", "", printable(finding.mend)));
      (void)std::fflush(stdout);
    }
  };
  std::map<Daemon, Reading> readings;
  for (const Daemon daemon : kDaemons) {
    report(check_daemon(home, daemon, readings[daemon] = read_daemon(home, daemon)));
  }
  report(check_memlock(home, readings[Daemon::kStager]));
  report(check_sandbox(home, readings[Daemon::kCompile]));
  const Result<int> toolkit = find_nvrtc_version();
  report(check_nvrtc(toolkit));
  report(check_driver(toolkit));
  std::ranges::for_each(check_torch(), report);
  if (as_json) {
    fmt::print("{}\n",
               Json{{"checks", checks}}.dump(2, ' ', false, Json::error_handler_t::replace));
  }
  return all_well ? 0 : 1;
}

}  // namespace stoker::cli
