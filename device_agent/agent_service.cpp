#include "device_agent/agent_service.h"

#include <sys/resource.h>

#include <sstream>

#include "common/text.h"
#include "device_agent/models/model_host.h"
#include "device_agent/requests/routing.h"

namespace stoker::agent {
namespace {

std::vector<std::string> paths_in(std::string_view list) {
  std::vector<std::string> paths;
  std::istringstream items{std::string(list)};
  for (std::string item; std::getline(items, item, ':');) {
    paths.emplace_back(trim(item));
  }
  return paths;
}

Status check_paths(std::string_view list) {
  for (const std::string& path : paths_in(list)) {
    if (!path.starts_with('/')) {
      return fail(Code::kInvalidArgument, R"("{}" is not an absolute path)", printable(path));
    }
  }
  return {};
}

class AgentService final : public host::Service {
 public:
  void declare(host::Settings& keys) override {
    keys.add("launch_timeout", settings_.launch_timeout,
             "How long a kernel may run, unless its launch says otherwise; 0 for no limit");
    keys.add("hold_limit", settings_.hold_limit,
             "How long one client may keep the others off a device while it times kernels");
    keys.add(
        "memory_limit", settings_.memory_limit,
        "Memory for all clients together on each device; 0 for half the host's, or a GPU's all");
    keys.add("client_quota", settings_.client_quota,
             "Memory for one client; 0 for all of memory_limit");
    keys.add("cache_limit", settings_.cache_limit, "Freed memory that each client keeps for reuse");
    keys.add("published_limit", settings_.published_limit,
             "Memory for published tensors on each device; 0 for half of memory_limit");
    keys.add("executor_memory", settings_.executor_memory,
             "What one client's CPU kernels may allocate for themselves, thread stacks included");
    keys.add("threads", settings_.threads, 0, 4096,
             "OpenMP threads of a CPU kernel; 0 for every usable CPU");
    keys.add("max_clients", settings_.max_clients, 1, 65536, "Devices that may be open at a time");
    keys.add_checked("plugins", settings_.plugins, check_paths,
                     "Absolute paths of back-end plug-ins, separated by colons");
    keys.add_checked("libtorch", settings_.libtorch, check_paths,
                     "The absolute path of PyTorch's lib folder, for models; empty for that of the "
                     "PyTorch installed beside the agent");
    keys.add_checked("onnxruntime", settings_.onnxruntime, check_paths,
                     "The absolute path of libonnxruntime.so, for ONNX models; empty for the one "
                     "installed beside the agent");
    keys.mark_start_only({"plugins"});
  }

  Status start(const host::Context& context) override {
    // Each memory segment and each kernel takes a descriptor, both here and in an executor, so the
    // usual soft limit of 1,024 is too low. Executors inherit the raised limit.
    if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
      files.rlim_cur = files.rlim_max;
      ::setrlimit(RLIMIT_NOFILE, &files);
    }
    models_lock_ = claim_models_folder(context.home);
    catalog_ = std::make_unique<DeviceCatalog>(context, settings_);
    STOKER_TRY(catalog_->add_backend("cpu"));
    STOKER_TRY(catalog_->add_backend("cuda"));
    for (const std::string& path : paths_in(settings_.plugins)) {
      STOKER_TRY(catalog_->add_backend(path));
    }
    catalog_->add_installed_backends();
    STOKER_TRY(catalog_->find("cpu"));
    supervisor_ = std::make_unique<Supervisor>(context, settings_, *catalog_);
    route_device_requests(*supervisor_);
    route_memory_requests(*supervisor_);
    route_launch_requests(*supervisor_);
    route_model_requests(*supervisor_);
    route_remote_requests(*supervisor_);
    return {};
  }

  void reload() override {
    for (ManagedDevice* device : catalog_->known()) {
      device->reload();
    }
  }

  host::Succession succession() const override { return host::Succession::kSideBySide; }

  Status health() const override {
    for (const ManagedDevice* device : catalog_->known()) {
      STOKER_TRY(device->health());
    }
    return {};
  }

 private:
  AgentSettings settings_;
  Fd models_lock_;
  std::unique_ptr<DeviceCatalog> catalog_;
  std::unique_ptr<Supervisor> supervisor_;
};

}  // namespace

std::unique_ptr<host::Service> make_agent_service() { return std::make_unique<AgentService>(); }

}  // namespace stoker::agent
