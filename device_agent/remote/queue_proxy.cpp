#include "device_agent/remote/queue_proxy.h"

#include <algorithm>
#include <cstring>

namespace stoker::agent {
namespace {

using schema::AgentRelay;

bool is_valid(AgentRelay::Stream::Reader stream) {
  const auto commands = stream.getCommands();
  for (const auto command : commands) {
    if (command.size() > sizeof(QueuedCommand)) {
      return false;
    }
  }
  return commands.size() <= std::min<uint64_t>(stream.getSubmitted(), kRingCapacity);
}

void write_limits(const KernelLimits& limits, rpc::Call<AgentRelay>::Reply& reply) {
  reply->setLoadBlockThreads(limits.block_threads);
  reply->setLoadSharedBytes(limits.shared_bytes);
  reply->setLoadBlock({limits.block.data(), limits.block.size()});
  reply->setLoadBoundPointers(limits.bound_pointers);
  reply->setLoadBoundAlignment(limits.bound_alignment);
  reply->setLoadBoundBytes(limits.bound_bytes);
  const auto& text = limits.signature;
  reply->setLoadSignature(std::string(text.data(), ::strnlen(text.data(), text.size())));
}

}  // namespace

QueueProxy::~QueueProxy() { stop_polling(); }

Status QueueProxy::accept(const rpc::Call<AgentRelay>& call) {
  const auto streams = call.request().getStreams();
  bool valid = streams.size() == kMaxStreams;
  for (const auto stream : streams) {
    valid = valid && is_valid(stream);
  }
  if (!valid) {
    return fail(Code::kInvalidArgument, "the batch of launches does not fit the launch queue");
  }
  // Answer the previous call first. Its reply is built from entries that the new commands may
  // overwrite.
  if (waiting_) {
    answer();
  }
  for (uint32_t index = 0; index < kMaxStreams; ++index) {
    const auto commands = streams[index].getCommands();
    uint64_t position = streams[index].getSubmitted() - commands.size();
    for (const auto command : commands) {
      auto* entry =
          reinterpret_cast<capnp::byte*>(&queue_.rings[index].commands[position++ % kRingCapacity]);
      std::copy(command.begin(), command.end(), entry);
    }
  }
  waiting_ = call;
  poll(0s);
  return {};
}

void QueueProxy::poll(Duration waited) {
  bool has_progress = queue_.faulted != 0;
  const auto streams = waiting_->request().getStreams();
  for (uint32_t index = 0; index < kMaxStreams; ++index) {
    CommandRing& ring = queue_.rings[index];
    // Store the count on every poll, and not just once. If a kernel overwrote it, the executor
    // could otherwise sleep for ever.
    if (const uint64_t count = streams[index].getSubmitted();
        ring.submitted.exchange(count) != count) {
      ring.work.wake();
    }
    has_progress = has_progress || ring.completed != streams[index].getCompleted();
  }
  if (has_progress) {
    answer();
    return;
  }
  const Duration pause = std::clamp<Duration>(waited / 16, 1ms, 25ms);
  next_poll_ = loop_.after(pause, [this, total = waited + pause] { poll(total); });
}

void QueueProxy::stop_polling() {
  if (next_poll_) {
    loop_.cancel(*next_poll_);
  }
}

void QueueProxy::answer() {
  stop_polling();
  rpc::Call<AgentRelay>::Reply reply;
  reply->setFaulted(queue_.faulted != 0);
  const auto streams = waiting_->request().getStreams();
  auto completed = reply->initCompleted(kMaxStreams);
  std::vector<uint32_t> recorded;
  for (uint32_t index = 0; index < kMaxStreams; ++index) {
    const CommandRing& ring = queue_.rings[index];
    const uint64_t known = streams[index].getCompleted();
    completed.set(index, ring.completed);
    for (uint64_t i = 0; i < std::min<uint64_t>(completed[index] - known, kRingCapacity); ++i) {
      if (const QueuedCommand& command = ring.commands[(known + i) % kRingCapacity];
          command.operation == Operation::kRecord) {
        recorded.push_back(command.target % kMaxEvents);
      }
    }
  }
  auto events = reply->initEvents(recorded.size());
  for (unsigned i = 0; i < events.size(); ++i) {
    events[i].setSlot(recorded[i]);
    events[i].setNanos(queue_.event_nanoseconds[recorded[i]]);
  }
  if (completed[kLoadStream] != streams[kLoadStream].getCompleted()) {
    const auto& text = queue_.load_error;
    reply->setLoadError(std::string(text.data(), ::strnlen(text.data(), text.size())));
    write_limits(queue_.load_limits, reply);
  }
  std::exchange(waiting_, std::nullopt)->reply(std::move(reply));
}

}  // namespace stoker::agent
