#include "services/client/cache/transfer_buffer.h"

#include <unistd.h>

#include <algorithm>

namespace stoker::cache {

TransferBuffers::~TransferBuffers() { delete kept_.load(); }

Result<std::unique_ptr<TransferBuffer>> TransferBuffers::take(Bytes at_least) {
  std::unique_ptr<TransferBuffer> buffer(kept_.exchange(nullptr));
  if (buffer && buffer->owner == getpid() && buffer->memory.size() >= at_least) {
    return buffer;
  }
  // Make it large enough for any later batch. Pages that are never touched take no memory.
  STOKER_ASSIGN(auto memory, SharedMemory::create("stoker-cache", std::max(at_least, kKeptSize)));
  return std::make_unique<TransferBuffer>(TransferBuffer{std::move(memory), getpid()});
}

void TransferBuffers::give_back(std::unique_ptr<TransferBuffer> buffer) {
  if (buffer && buffer->reusable && buffer->memory.size() <= kKeptSize) {
    delete kept_.exchange(buffer.release());
  }
}

}  // namespace stoker::cache
