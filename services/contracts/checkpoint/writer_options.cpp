#include "services/contracts/checkpoint/writer_options.h"

#include "services/contracts/checkpoint/file_names.h"

namespace stoker::checkpoint {

Status validate(const WriterOptions& options) {
  if (options.rank >= options.world_size || options.world_size > kMaxWorldSize) {
    return fail(Code::kInvalidArgument, "there is no rank {} of {}; a job has 1 to {} ranks",
                options.rank, options.world_size, kMaxWorldSize);
  }
  if (!is_attempt(options.attempt)) {
    return fail(Code::kInvalidArgument,
                "every rank must give the same attempt id, of 16 hex digits");
  }
  if (options.slots == 0 || options.slots > kMaxSlots) {
    return fail(Code::kInvalidArgument, "a rank may have 1 to {} slots, not {}", kMaxSlots,
                options.slots);
  }
  if (options.commit_timeout <= Duration::zero()) {
    return fail(Code::kInvalidArgument, "the commit timeout must be positive");
  }
  return {};
}

}  // namespace stoker::checkpoint
