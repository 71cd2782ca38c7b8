#include "device_agent/supervisor/device_probe.h"

#include <thread>

#include "common/catching.h"

namespace stoker::agent {
namespace {

/// How long a request that wants a fresh answer may hold up the event loop.
constexpr Duration kLongestProbeWait = 2s;
/// A driver that has been silent for this long has lost its device.
constexpr Duration kLongestDriverSilence = 30s;

DeviceProbe::Answer describe_device(const StokerBackend& backend, uint32_t ordinal) {
  StokerDeviceInfo info{.struct_size = sizeof info};
  STOKER_TRY(invoke(backend.describe_device, ordinal, &info));
  info.model[sizeof info.model - 1] = info.target[sizeof info.target - 1] = '\0';
  return info;
}

}  // namespace

DeviceProbe::~DeviceProbe() {
  // The process should not exit while a thread is in the driver, unless that thread is stuck.
  if (pending_.valid()) {
    pending_.wait_for(kLongestProbeWait);
  }
}

DeviceProbe::Answer DeviceProbe::ask_here() const { return describe_device(backend_, ordinal_); }

std::optional<DeviceProbe::Answer> DeviceProbe::ask() {
  if (!has_own_thread()) {
    return ask_here();
  }
  // A pending answer may be from before whatever the caller wants to know about.
  std::ignore = collect(kLongestProbeWait);
  start();
  return collect(kLongestProbeWait);
}

std::optional<DeviceProbe::Answer> DeviceProbe::poll() {
  if (!has_own_thread()) {
    return ask_here();
  }
  std::optional<Answer> answer = collect(Duration::zero());
  start();
  if (!answer && pending_.valid() && clock_.now() - asked_at_ > kLongestDriverSilence) {
    return Answer(fail(Code::kDeviceLost, "its driver has not answered for {}",
                       to_string(kLongestDriverSilence)));
  }
  return answer;
}

void DeviceProbe::start() {
  if (pending_.valid()) {
    return;
  }
  // If the system refuses a thread, nothing is pending, and the next call tries again.
  run_or_report([this] {
    std::packaged_task<Answer()> task([backend = &backend_, ordinal = ordinal_] {
      return catching([&] { return describe_device(*backend, ordinal); });
    });
    std::future<Answer> answer = task.get_future();
    // The thread is never joined, since a stuck driver would then keep the agent from stopping.
    std::thread(std::move(task)).detach();
    pending_ = std::move(answer);
    asked_at_ = clock_.now();
  });
}

std::optional<DeviceProbe::Answer> DeviceProbe::collect(Duration patience) {
  if (!pending_.valid() ||
      pending_.wait_for(asked_at_ + patience - clock_.now()) != std::future_status::ready) {
    return std::nullopt;
  }
  return pending_.get();
}

}  // namespace stoker::agent
