// Streams and events.
#include <chrono>
#include <thread>
#include <utility>

#include "tests/cpp/device_agent/cuda/double/driver.h"

namespace stoker::cuda {

struct OpaqueEvent {
  OpaqueContext* context;
  bool timed;
  /// Null until it is recorded.
  OpaqueStream* stream = nullptr;
  uint64_t position = 0;
  std::chrono::steady_clock::time_point time{};

  bool done() const { return stream == nullptr || stream->completed >= position; }
};

namespace {

[[noreturn]] void serve(OpaqueStream* stream) {
  while (true) {
    std::function<Outcome()> run;
    {
      Call call;
      call.wait([&] {
        return stream->completed < stream->released && stream->context->sticky == Outcome::kSuccess;
      });
      run = stream->queue.front().run;
    }
    const Outcome outcome = run();
    const Call call;
    if (outcome == Outcome::kSuccess) {
      stream->queue.pop_front();
      ++stream->completed;
    } else {
      stream->context->sticky = outcome;
    }
    announce();
  }
}

void release(OpaqueStream& stream, uint64_t position) {
  if (position > stream.released) {
    stream.released = position;
    if (!std::exchange(stream.has_worker, true)) {
      std::thread(serve, &stream).detach();
    }
    announce();
  }
}

Outcome reach(Call& call, OpaqueStream& stream, uint64_t position) {
  release(stream, position);
  const Outcome& sticky = stream.context->sticky;
  call.wait([&] { return stream.completed >= position || sticky != Outcome::kSuccess; });
  return sticky;
}

}  // namespace

Outcome enqueue(OpaqueStream& stream, Work work) {
  require(stream.queue.size() < 1024, "a launch blocks while this much is queued");
  if (stream.context->sticky == Outcome::kSuccess) {
    stream.queue.push_back(std::move(work));
    ++stream.submitted;
  }
  return stream.context->sticky;
}

Outcome synchronize(Call& call, OpaqueContext& context) {
  std::map<OpaqueStream*, uint64_t> ends;
  for (OpaqueStream* stream : context.streams) {
    release(*stream, ends[stream] = stream->submitted);
  }
  for (const auto& [stream, end] : ends) {
    reach(call, *stream, end);
  }
  flush_prints();
  flush_assertions();
  return context.sticky;
}

Outcome cuStreamCreate(StreamHandle* stream, unsigned flags) {
  const Call call;
  require(flags == kStreamNonBlocking, "the double has no streams that wait for the legacy one");
  *stream = Handles<OpaqueStream>::make({&call.context()});
  call.context().streams.push_back(*stream);
  return call.context().sticky;
}

Outcome cuStreamSynchronize(StreamHandle handle) {
  Call call;
  OpaqueStream& stream = call.stream(handle);
  const Outcome outcome = reach(call, stream, stream.submitted);
  flush_prints();
  flush_assertions();
  return outcome;
}

Outcome cuStreamWaitEvent(StreamHandle stream, EventHandle handle, unsigned flags) {
  const Call call;
  const OpaqueEvent event = Handles<OpaqueEvent>::at(handle);
  require(flags == 0 && event.stream != nullptr, "waiting for an event never recorded is no wait");
  return enqueue(call.stream(stream), {[event] {
                   Call waiting;
                   return reach(waiting, *event.stream, event.position);
                 }});
}

Outcome cuEventCreate(EventHandle* event, unsigned flags) {
  const Call call;
  require(flags == kEventTimed || flags == kEventUntimed, "an event's flags must be known");
  *event = Handles<OpaqueEvent>::make({&call.context(), flags == kEventTimed});
  return call.context().sticky;
}

Outcome cuEventRecord(EventHandle handle, StreamHandle stream) {
  const Call call;
  OpaqueEvent& event = Handles<OpaqueEvent>::at(handle);
  require(event.context == &call.context(), "an event and its stream share a context");
  require(event.done(), "recording a pending event again loses what it stood for");
  event.stream = &call.stream(stream);
  event.position = event.stream->submitted + 1;
  return enqueue(*event.stream, {[&event] {
    event.time = std::chrono::steady_clock::now();
    return Outcome::kSuccess;
  }});
}

Outcome cuEventQuery(EventHandle handle) {
  const Call call;
  const OpaqueEvent& event = Handles<OpaqueEvent>::at(handle);
  require(event.stream != nullptr, "an event that was never recorded always seems complete");
  if (event.context->sticky != Outcome::kSuccess) {
    return event.context->sticky;
  }
  if (is_lost()) {
    return event.context->sticky = Outcome::kUnknown;
  }
  release(*event.stream, event.position);
  return event.done() ? Outcome::kSuccess : Outcome::kNotReady;
}

Outcome cuEventElapsedTime(float* milliseconds, EventHandle start, EventHandle end) {
  const Call call;
  for (OpaqueEvent* handle : {start, end}) {
    const OpaqueEvent& event = Handles<OpaqueEvent>::at(handle);
    require(
        event.timed && event.stream != nullptr && event.done() && event.context == &call.context(),
        "elapsed time is between timed events of the context that have completed");
  }
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return Outcome::kSuccess;
}

}  // namespace stoker::cuda
