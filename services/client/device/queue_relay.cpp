#include "services/client/device/queue_relay.h"

#include <algorithm>

namespace stoker::agent {
namespace {

KernelLimits read_limits(schema::AgentRelay::Reply::Reader reply) {
  KernelLimits limits{.block_threads = reply.getLoadBlockThreads(),
                      .shared_bytes = reply.getLoadSharedBytes(),
                      .bound_pointers = reply.getLoadBoundPointers(),
                      .bound_alignment = reply.getLoadBoundAlignment(),
                      .bound_bytes = reply.getLoadBoundBytes()};
  if (const auto block = reply.getLoadBlock(); block.size() == limits.block.size()) {
    limits.block = {block[0], block[1], block[2]};
  }
  rpc::view(reply.getLoadSignature()).copy(limits.signature.data(), limits.signature.size());
  return limits;
}

}  // namespace

void QueueRelay::forward() {
  const std::scoped_lock lock(mutex_);
  send_if_due();
}

void QueueRelay::flush() {
  const std::scoped_lock lock(mutex_);
  send();
}

void QueueRelay::restart() {
  const std::scoped_lock lock(mutex_);
  ++epoch_;
  unanswered_ = 0;
  for (uint32_t stream = 0; stream < kMaxStreams; ++stream) {
    queue().rings[stream].completed = sent_[stream];
  }
  queue().faulted = 0;
}

void QueueRelay::send_if_due() {
  bool unsent = false;
  bool unfinished = false;
  for (uint32_t stream = 0; stream < kMaxStreams; ++stream) {
    unsent |= queue().rings[stream].submitted != sent_[stream];
    unfinished |= queue().rings[stream].completed != sent_[stream];
  }
  if (queue().faulted == 0 && ((unsent && unanswered_ < 2) || (unfinished && unanswered_ == 0))) {
    send();
  }
}

void QueueRelay::send() {
  rpc::Request<schema::AgentRelay> request;
  auto streams = request->initStreams(kMaxStreams);
  for (uint32_t stream = 0; stream < kMaxStreams; ++stream) {
    const CommandRing& ring = queue().rings[stream];
    const uint64_t first = std::exchange(sent_[stream], ring.submitted);
    streams[stream].setCompleted(ring.completed);
    streams[stream].setSubmitted(sent_[stream]);
    auto commands = streams[stream].initCommands(static_cast<unsigned>(sent_[stream] - first));
    for (unsigned i = 0; i < commands.size(); ++i) {
      const QueuedCommand& command = ring.commands[(first + i) % kRingCapacity];
      commands.set(i, {reinterpret_cast<const capnp::byte*>(&command), command.used_bytes()});
    }
  }
  ++unanswered_;
  session_.send<schema::AgentRelay>(
      request, [weak = weak_from_this(), epoch = epoch_](schema::AgentRelay::Reply::Reader reply) {
        if (const auto self = weak.lock()) {
          self->receive(epoch, reply);
        }
      });
}

void QueueRelay::receive(uint64_t epoch, schema::AgentRelay::Reply::Reader reply) {
  const std::scoped_lock lock(mutex_);
  if (epoch != epoch_) {
    return;
  }
  --unanswered_;
  for (const auto event : reply.getEvents()) {
    queue().event_nanoseconds[event.getSlot() % kMaxEvents] = event.getNanos();
  }
  const auto completed = reply.getCompleted();
  for (uint32_t stream = 0; stream < std::min(completed.size(), kMaxStreams); ++stream) {
    CommandRing& ring = queue().rings[stream];
    if (stream == kLoadStream && ring.completed != completed[stream]) {
      auto& text = queue().load_error;
      text[rpc::view(reply.getLoadError()).copy(text.data(), text.size() - 1)] = '\0';
      queue().load_limits = read_limits(reply);
    }
    ring.completed = completed[stream];
  }
  // Set the flag last, since a thread that sees it takes the counts as final.
  queue().faulted = reply.getFaulted() ? 1 : 0;
  for (CommandRing& ring : queue().rings) {
    ring.progress.ring();
  }
  send_if_due();
}

}  // namespace stoker::agent
