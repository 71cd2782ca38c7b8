#pragma once

#include "device_agent/executor/model_runner.h"
#include "device_agent/executor/resource_table.h"

namespace stoker::agent {

/// Adapts a runner that knows only dense tensors in host memory to a device whose memory is
/// elsewhere, by copying each input from the device and each output to it. The resources must
/// outlive the result.
std::unique_ptr<ModelRunner> with_host_copies(std::unique_ptr<ModelRunner> runner,
                                              const ResourceTable& resources);

}  // namespace stoker::agent
