#pragma once

#include "services/client/device/handles.h"
#include "services/client/model/archive.h"
#include "services/contracts/device/model_frame.h"

namespace stoker::model {

/// Gives the agent's `model` its weights, and returns where each lies. Those that the device has
/// already are not sent, and an unchanged file's are not even read.
Result<std::vector<agent::PlacedWeight>> share_weights(const Archive& archive, Device::Impl& device,
                                                       uint64_t model);

}  // namespace stoker::model
