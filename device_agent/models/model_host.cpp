#include "device_agent/models/model_host.h"

#include <fcntl.h>
#include <sys/file.h>

#include "common/process/subprocess.h"
#include "device_agent/executor/onnx_loader.h"
#include "device_agent/executor/torch_loader.h"

namespace stoker::agent {
namespace {

/// Returns the paths in a folder, or none if it cannot be listed.
std::vector<Path> paths_under(const Path& folder) {
  const auto names = local_file_system().list(folder);
  std::vector<Path> paths;
  for (const std::string& name : names ? *names : std::vector<std::string>()) {
    paths.push_back(folder / name);
  }
  return paths;
}

Path own_libraries() { return program_directory().parent_path() / "lib"; }

}  // namespace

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
  for (const Path& python : paths_under(own_libraries())) {
    if (Path folder = python / "site-packages/torch/lib"; files.info(folder)) {
      return folder;
    }
  }
  return fail(Code::kUnavailable,
              "the agent needs libtorch to run models, and no PyTorch is installed under {}; set "
              "agent.libtorch to a folder such as /opt/venv/lib/python3.11/site-packages/torch/lib",
              own_libraries());
}

Result<Path> find_onnxruntime(const AgentSettings& settings) {
  if (!local_file_system().info(onnx_plugin())) {
    return fail(
        Code::kUnavailable,
        "this agent cannot run ONNX models, since its plug-in {} is missing; install Stoker "
        "again, and `pip install onnxruntime` beside it",
        onnx_plugin());
  }
  if (!settings.onnxruntime.empty()) {
    return Path(settings.onnxruntime);
  }
  // A wheel keeps the library in its package, and conda's package has it among the others.
  std::vector<Path> folders;
  for (const Path& python : paths_under(own_libraries())) {
    folders.push_back(python / "site-packages/onnxruntime/capi");
  }
  folders.push_back(own_libraries());
  for (const Path& folder : folders) {
    for (const Path& file : paths_under(folder)) {
      if (file.filename().native().starts_with("libonnxruntime.so")) {
        return file;
      }
    }
  }
  return fail(
      Code::kUnavailable,
      "the agent needs ONNX Runtime to run ONNX models, and none is installed under {}; run "
      "`pip install onnxruntime` in that environment, or set agent.onnxruntime to the path "
      "of libonnxruntime.so",
      own_libraries());
}

std::string describe_processor() {
  return fmt::format("x86_64{}{}{}{}", __builtin_cpu_supports("x86-64-v3") ? " AVX2" : "",
                     __builtin_cpu_supports("x86-64-v4") ? " AVX512" : "",
                     __builtin_cpu_supports("avx512vnni") ? " AVX512_VNNI" : "",
                     __builtin_cpu_supports("amx-tile") ? " AMX_TILE" : "");
}

}  // namespace stoker::agent
