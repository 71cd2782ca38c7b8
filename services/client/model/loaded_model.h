#pragma once

#include <mutex>

#include "services/client/device/handles.h"
#include "services/client/model/description.h"

namespace stoker {

struct Model::Impl {
  std::shared_ptr<Device::Impl> device;
  std::shared_ptr<const uint64_t> handle;
  std::string name;
  model::Description description;
  uint32_t timeout_ms = 0;

  std::mutex mutex;
  /// Frames that no call is using.
  std::vector<Tensor> frames;

  /// Has the executor load it, so that a library which cannot be loaded is refused now.
  Status prepare();
};

}  // namespace stoker
