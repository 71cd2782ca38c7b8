#include "device_agent/supervisor/device_catalog.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/files/file_system.h"
#include "common/process/subprocess.h"
#include "common/text.h"
#include "services/host/log.h"

namespace stoker::agent {

Status DeviceCatalog::add_backend(const std::string& source) {
  STOKER_ASSIGN(const StokerBackend* backend, load_backend(source));
  const std::string_view name = backend->name;
  if (std::ranges::any_of(backends_, [&](const Backend& f) { return f.backend->name == name; })) {
    return fail(Code::kAlreadyExists, "the plug-in {} takes the name {}, which is in use", source,
                name);
  }
  backends_.push_back({backend, source});
  return {};
}

void DeviceCatalog::add_installed_backends() {
  const Path folder = program_directory().parent_path() / "libexec/stoker/backends";
  auto names = local_file_system().list(folder);
  if (!names) {
    return;
  }
  std::ranges::sort(*names);
  for (const std::string& name : *names) {
    const Status added = name.ends_with(".so") ? add_backend(folder / name) : Status();
    if (!added && added.error().code != Code::kAlreadyExists) {
      log::warning("{}", added.error().message);
    }
  }
}

Result<ManagedDevice*> DeviceCatalog::find(std::string_view name) {
  const std::size_t colon = name.find(':');
  const std::string_view kind = name.substr(0, colon);
  std::string_view which = colon == std::string_view::npos ? "0" : name.substr(colon + 1);
  if (which.starts_with("gpu-") || which.starts_with("mig-")) {
    which.remove_prefix(4);
  }
  std::vector<std::string> others;
  for (Backend& entry : backends_) {
    if (entry.backend->name != kind) {
      others.emplace_back(entry.backend->name);
      continue;
    }
    discover(entry);
    if (entry.devices.empty()) {
      return fail(Code::kUnavailable, "there is no {} device: {}", kind, entry.absent);
    }
    std::vector<std::string> present;
    for (ManagedDevice& device : entry.devices) {
      if (device.name() == fmt::format("{}:{}", kind, which) || device.uuid() == which) {
        return &device;
      }
      present.push_back(fmt::format("{} ({})", device.name(), device.uuid()));
    }
    return fail(Code::kUnavailable, "there is no device {}; the agent has {}", printable(name),
                fmt::join(present, ", "));
  }
  return fail(Code::kInvalidArgument, "the agent has no back end named \"{}\"; it has {}",
              printable(kind.substr(0, 64)), fmt::join(others, ", "));
}

const std::list<DeviceCatalog::Backend>& DeviceCatalog::discover_all() {
  for (Backend& entry : backends_) {
    discover(entry);
  }
  return backends_;
}

std::vector<ManagedDevice*> DeviceCatalog::known() {
  std::vector<ManagedDevice*> devices;
  for (Backend& entry : backends_) {
    for (ManagedDevice& device : entry.devices) {
      devices.push_back(&device);
    }
  }
  return devices;
}

void DeviceCatalog::discover(Backend& entry) {
  if (!entry.devices.empty()) {
    return;
  }
  uint32_t count = 0;
  const Status counted = invoke(entry.backend->count_devices, &count);
  entry.absent = counted ? "its driver lists none" : counted.error().message;
  for (uint32_t ordinal = 0; counted && ordinal < count; ++ordinal) {
    entry.devices.emplace_back(host_, settings_, *entry.backend, entry.source, ordinal);
  }
}

}  // namespace stoker::agent
