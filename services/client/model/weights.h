#pragma once

#include "services/client/device/handles.h"
#include "services/client/model/archive.h"
#include "services/contracts/device/model_frame.h"

namespace stoker::model {

/// Gives the agent's model with the handle `model` the package's weights, and returns where each
/// lies in the agent's memory. Weights that the device already has are not sent. If it has them
/// all, and the file is unchanged since an earlier load, they are not even read.
Result<std::vector<agent::PlacedWeight>> share_weights(const Archive& archive, Device::Impl& device,
                                                       uint64_t model);

}  // namespace stoker::model
