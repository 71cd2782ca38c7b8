#include "device_agent/models/model_host.h"

#include <fcntl.h>
#include <sys/file.h>

#include "common/process/subprocess.h"
#include "device_agent/executor/torch_loader.h"

namespace stoker::agent {

Path models_folder(const Home& home) { return home.data_directory(Daemon::kAgent) / "models"; }

Fd claim_models_folder(const Home& home) {
  const Path folder = models_folder(home);
  std::error_code ignored;
  std::filesystem::create_directories(folder.parent_path(), ignored);
  Fd lock(::open((folder.native() + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) {
    std::filesystem::remove_all(folder, ignored);
  }
  ::flock(lock.get(), LOCK_SH | LOCK_NB);
  std::filesystem::create_directories(folder, ignored);
  return lock;
}

Result<Path> find_libtorch(const AgentSettings& settings) {
  FileSystem& files = local_file_system();
  if (!files.info(torch_plugin())) {
    return fail(Code::kUnavailable,
                "this agent cannot run models, since {} is missing; build Stoker with PyTorch "
                "installed",
                torch_plugin());
  }
  if (!settings.libtorch.empty()) {
    return Path(settings.libtorch);
  }
  const Path libraries = program_directory().parent_path() / "lib";
  const auto names = files.list(libraries);
  for (const std::string& name : names ? *names : std::vector<std::string>()) {
    if (Path folder = libraries / name / "site-packages/torch/lib"; files.info(folder)) {
      return folder;
    }
  }
  return fail(Code::kUnavailable,
              "the agent needs libtorch to run models, and no PyTorch is installed under {}; set "
              "agent.libtorch to a folder such as /opt/venv/lib/python3.11/site-packages/torch/lib",
              libraries);
}

std::string describe_processor() {
  return fmt::format("x86_64{}{}{}{}", __builtin_cpu_supports("x86-64-v3") ? " AVX2" : "",
                     __builtin_cpu_supports("x86-64-v4") ? " AVX512" : "",
                     __builtin_cpu_supports("avx512vnni") ? " AVX512_VNNI" : "",
                     __builtin_cpu_supports("amx-tile") ? " AMX_TILE" : "");
}

}  // namespace stoker::agent
