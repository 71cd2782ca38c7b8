#pragma once

#include <functional>

#include "services/client/checkpoint/ledger.h"
#include "services/contracts/checkpoint/manifest.h"

namespace stoker::checkpoint {

/// Gives some more of the dense bytes of one of a plan's tensors: whole elements, starting at
/// `offset`. They must stay valid until the next call.
using TensorSource = std::function<Result<ByteView>(size_t tensor, uint64_t offset)>;

/// Sends one rank's file and its index to the stager, for a save that has no slot, as
/// `stream_buffer.h` describes. `tail` has the values and then the structure. It returns once the
/// stager has made the part durable or has hung up, and says whether it was the former. An error
/// means that this side could not go on.
Result<bool> send_part(int socket, std::span<std::byte> buffer, const Submission& save,
                       const SaveInfo& name, uint32_t rank, const TensorSource& tensors,
                       std::span<const std::string> tail);

}  // namespace stoker::checkpoint
