#pragma once

#include <mutex>

#include "services/client/device/handles.h"
#include "services/client/model/description.h"
#include "services/contracts/device/model_frame.h"

namespace stoker {

/// The agent's memory that one call of a model leaves for the next, since each allocation is a
/// round trip to the agent.
struct CallBuffers {
  Tensor frame;  ///< See model_frame.h.
  /// Small copies of the last call's inputs, by their positions.
  std::map<std::size_t, Tensor> inputs{};
};

/// The object behind a `Model`. Only `spare_buffers` changes after it has been loaded.
struct Model::Impl {
  std::shared_ptr<Device::Impl> device;
  /// The agent's handle, from `own_kernel`.
  std::shared_ptr<const uint64_t> handle;
  std::string name;
  model::Description description;
  agent::ModelEngine engine = agent::ModelEngine::kTorch;
  std::map<std::string, std::string> passed_over;
  /// The limit on each call, or 0 for none.
  uint32_t timeout_ms = 0;

  std::mutex mutex;
  /// Those that no call is using. `mutex` guards them.
  std::vector<CallBuffers> spare_buffers;

  /// Has the executor load the model now, so that a bad library fails `load_model` and not the
  /// first call.
  Status prepare();
};

}  // namespace stoker
