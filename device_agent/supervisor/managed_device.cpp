#include "device_agent/supervisor/managed_device.h"

#include <sys/resource.h>

#include "common/digest.h"
#include "device_agent/models/model_host.h"
#include "services/contracts/device/cuda_memory_port.h"
#include "services/host/log.h"

namespace stoker::agent {
namespace {

/// Keeps only the variables that a CPU executor needs. The agent's others may hold secrets, which a
/// client's kernel could read.
Environment confined_environment(Environment all) {
  std::erase_if(all, [](const auto& variable) {
    const std::string& name = variable.first;
    return name != "LD_LIBRARY_PATH" && !name.ends_with("SAN_OPTIONS");
  });
  return all;
}

}  // namespace

ManagedDevice::ManagedDevice(const host::Context& host, const AgentSettings& settings,
                             const StokerBackend& backend, std::string source, uint32_t ordinal)
    : settings_(settings),
      backend_(backend),
      source_(std::move(source)),
      ordinal_(ordinal),
      name_(fmt::format("{}:{}", backend.name, ordinal)),
      models_folder_(models_folder(host.home)),
      probe_(backend, ordinal, host.clock),
      executors_(host.loop, host.launcher, [this] { return executor_command(); }),
      healthy_(host.metrics.gauge("stoker_agent_device_healthy", "Whether the device works.",
                                  {{"device", name_}})) {
  for (const auto& [code, cause] : {std::pair(Code::kKernelFault, "crash"),
                                    {Code::kTimeout, "timeout"},
                                    {Code::kDeviceLost, "device_lost"},
                                    {Code::kInternal, "other"}}) {
    fault_counters_[code] =
        &host.metrics.counter("stoker_agent_faults_total", "Executors lost, by cause.",
                              {{"device", name_}, {"cause", cause}});
  }
  record(probe_.ask_here());
  if (info_.memory_kind == STOKER_MEMORY_CUDA && is_under_mps(uuid())) {
    log::warning("{} is shared through NVIDIA MPS, so a kernel's fault can end every process on it",
                 name_);
  }
}

std::string ManagedDevice::uuid() const {
  const std::string hex = to_hex(std::as_bytes(std::span(info_.uuid)));
  return fmt::format("{}-{}-{}-{}-{}", hex.substr(0, 8), hex.substr(8, 4), hex.substr(12, 4),
                     hex.substr(16, 4), hex.substr(20));
}

Bytes ManagedDevice::round_up(Bytes size) const {
  const uint64_t unit = std::max<uint64_t>(info_.granularity, 1);
  return {(std::max<uint64_t>(size.count, 1) + unit - 1) / unit * unit};
}

Result<std::shared_ptr<Memory>> ManagedDevice::reserve(Bytes size) {
  STOKER_TRY(health_);
  if (size > budget_->available()) {
    weights_.drop_unused();
  }
  if (size > budget_->available()) {
    return fail(Code::kOutOfMemory, "all clients together have {} of the {} allowed on {}",
                budget_->used, budget_->limit, name_);
  }
  int descriptor = -1;
  if (const Status allocated = invoke(backend_.allocate, ordinal_, size.count, &descriptor);
      !allocated) {
    STOKER_TRY(probe());
    return allocated.error();
  }
  return std::make_shared<Memory>(Memory{Fd(descriptor), size, Charge(budget_, size)});
}

Status ManagedDevice::probe() {
  record(probe_.ask());
  return health_;
}

void ManagedDevice::probe_in_background() { record(probe_.poll()); }

void ManagedDevice::record(const std::optional<DeviceProbe::Answer>& answer) {
  if (answer && *answer) {
    info_ = **answer;
    if (!health_) {
      log::info("{} works again", name_);
    }
    health_ = {};
  } else if (answer && health_) {
    health_ = fail(Code::kDeviceLost, "{} is lost: {}", name_, answer->error().message);
    log::error("{}", health_.error().message);
    executors_.drop_spare();
  }
  healthy_.Set(health_ ? 1 : 0);
  // By default clients may take all of a GPU's memory, but only half of the host's, which the rest
  // of the system needs too.
  const Bytes fitting{info_.memory_bytes / (info_.memory_kind == STOKER_MEMORY_HOST ? 2 : 1)};
  budget_->limit = settings_.memory_limit.count != 0 ? settings_.memory_limit : fitting;
}

void ManagedDevice::reload() {
  executors_.drop_spare();
  std::ignore = probe();
}

void ManagedDevice::count_fault(const Error& fault) {
  ++faults_;
  last_fault_ = fault.message;
  fault_counters_.at(fault_counters_.contains(fault.code) ? fault.code : Code::kInternal)
      ->Increment();
}

Command ManagedDevice::executor_command() const {
  Environment environment = current_environment();
  if ((backend_.flags & STOKER_BACKEND_HAS_DRIVER) == 0) {
    environment = confined_environment(std::move(environment));
  }
  environment["OMP_NUM_THREADS"] =
      std::to_string(settings_.threads != 0 ? settings_.threads : int64_t{info_.compute_units});
  // ONNX Runtime would otherwise try to report its use to its makers.
  environment["ORT_DISABLE_TELEMETRY"] = "1";
  const Result<Path> libtorch = find_libtorch(settings_);
  const Result<Path> onnxruntime = find_onnxruntime(settings_);
  return {.arguments = {program_directory() / "stoker-executor", std::to_string(kControlVersion),
                        source_, std::to_string(ordinal_),
                        std::to_string(settings_.executor_memory.count), models_folder_,
                        libtorch ? *libtorch : Path(), onnxruntime ? *onnxruntime : Path()},
          .environment = std::move(environment),
          .directory = "/",
          .limits = {{RLIMIT_CORE, 0}},
          .own_session = true,
          .die_with_parent = true};
}

}  // namespace stoker::agent
