#pragma once

#include <functional>

#include "services/client/checkpoint/save_tracker.h"
#include "services/contracts/checkpoint/manifest.h"

namespace stoker::checkpoint {

/// Returns the next bytes of the plan's tensor with that index, in dense order from the byte
/// `offset` on. It must return one or more whole elements. They must stay valid until the next
/// call.
using TensorSource = std::function<Result<ByteView>(size_t tensor, uint64_t offset)>;

/// Sends one rank's file and its index to the stager, for a save that has no slot, as
/// `stream_buffer.h` describes. `tail` has the values and then the structure.
///
/// Returns true once the stager has made the part durable. Returns false if the stager hung up
/// first, or the last wait was interrupted, and the stager must then be asked what happened. An
/// error means that this side could not send it all.
Result<bool> send_part(int socket, std::span<std::byte> buffer, const Submission& save,
                       const SaveInfo& name, uint32_t rank, const TensorSource& tensors,
                       std::span<const std::string> tail);

}  // namespace stoker::checkpoint
