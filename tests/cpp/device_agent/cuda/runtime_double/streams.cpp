// Streams and events. Work is put off for as long as CUDA's rules allow.

#include <unistd.h>

#include <utility>

#include "runtime.h"

namespace stoker::runtime_double {

struct Event {
  Mark mark{};
  bool was_queried = false;
};

namespace {

// NOLINTBEGIN(bugprone-throwing-static-initialization)
auto& progress = *new std::condition_variable;
/// The default streams come first, by device.
auto& streams = *new std::deque<Stream>{{.device = 0}, {.device = 1}};
// NOLINTEND(bugprone-throwing-static-initialization)
bool holds_other_threads = false;
int held_threads = 0;

bool is_held() { return holds_other_threads && gettid() != getpid(); }

bool is_reached(Mark mark) {
  return mark.stream == nullptr || mark.stream->finished >= mark.position;
}

/// Runs the next piece of work that `mark` depends on. False if another thread is running it.
bool advance(Call& call, Mark mark) {
  Stream& stream = *mark.stream;
  if (stream.is_running) {
    return false;
  }
  if (!is_reached(stream.queue.front().after)) {
    return advance(call, stream.queue.front().after);
  }
  const Work work = std::move(stream.queue.front());
  stream.queue.pop_front();
  stream.is_running = true;
  call.lock.unlock();
  if (work.run) {
    work.run();
  }
  call.lock.lock();
  stream.is_running = false;
  ++stream.finished;
  progress.notify_all();
  return true;
}

void reach(Call& call, Mark mark) {
  count("waits");
  ++held_threads;
  progress.wait(call.lock, [] { return !is_held(); });
  --held_threads;
  while (!is_reached(mark)) {
    if (!advance(call, mark)) {
      progress.wait(call.lock);
    }
  }
}

/// Does what it can without waiting for another thread, since the caller may hold Python's lock.
Error poll(Call& call, Mark mark) {
  while (!is_reached(mark)) {
    if (is_held() || !advance(call, mark)) {
      return kNotReady;
    }
  }
  return kSuccess;
}

Mark end_of(Stream& stream) { return {&stream, stream.submitted}; }

}  // namespace

Stream& stream_of(Stream* handle) {
  const int device = use_device();
  return reinterpret_cast<uintptr_t>(handle) <= 2 ? streams[device] : *handle;
}

void enqueue(Stream& stream, Work work) {
  if (stream.capture != nullptr) {
    stream.capture->work.push_back(std::move(work));
    return;
  }
  stream.queue.push_back(std::move(work));
  ++stream.submitted;
}

void finish(Call& call, Stream& stream) { reach(call, end_of(stream)); }

void finish_device(Call& call, int device) {
  // The lock is let go meanwhile, so another thread may add streams.
  for (std::size_t at = 0, size = streams.size(); at < size; ++at) {
    if (streams[at].device == device && !is_reached(end_of(streams[at]))) {
      finish(call, streams[at]);
    }
  }
}

EXPORTED Error cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  const Call call(__func__);
  *least = 0;
  *greatest = -3;
  return kSuccess;
}

/// Like all of PyTorch's, the stream is not ordered with the default one.
EXPORTED Error cudaStreamCreateWithPriority(Stream** stream, unsigned, int) {
  const Call call(__func__);
  *stream = &streams.emplace_back(Stream{.device = use_device()});
  return kSuccess;
}

EXPORTED Error cudaStreamSynchronize(Stream* stream) {
  Call call(__func__);
  if (spoils_capture()) {
    return fail(kNotAllowedInCapture);
  }
  finish(call, stream_of(stream));
  return kSuccess;
}

EXPORTED Error cudaStreamQuery(Stream* stream) {
  Call call(__func__);
  return poll(call, end_of(stream_of(stream)));
}

EXPORTED Error cudaDeviceSynchronize() {
  Call call(__func__);
  if (spoils_capture()) {
    return fail(kNotAllowedInCapture);
  }
  finish_device(call, use_device());
  return kSuccess;
}

EXPORTED Error cudaLaunchHostFunc(Stream* stream, void (*function)(void*), void* argument) {
  const Call call(__func__);
  enqueue(stream_of(stream), {.run = [=] { function(argument); }});
  return kSuccess;
}

EXPORTED Error cudaEventCreateWithFlags(Event** event, unsigned) {
  const Call call(__func__);
  use_device();
  *event = new Event;
  return kSuccess;
}

EXPORTED Error cudaEventDestroy(Event* event) {
  const Call call(__func__);
  delete event;
  return kSuccess;
}

EXPORTED Error cudaEventRecord(Event* event, Stream* stream) {
  const Call call(__func__);
  *event = {.mark = end_of(stream_of(stream))};
  return kSuccess;
}

EXPORTED Error cudaEventRecordWithFlags(Event* event, Stream* stream, unsigned) {
  return cudaEventRecord(event, stream);
}

EXPORTED Error cudaStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  const Call call(__func__);
  enqueue(stream_of(stream), {.after = event->mark});
  return kSuccess;
}

EXPORTED Error cudaEventSynchronize(Event* event) {
  Call call(__func__);
  if (spoils_capture()) {
    return fail(kNotAllowedInCapture);
  }
  reach(call, event->mark);
  return kSuccess;
}

/// The first query of an event runs nothing. Later ones do, so that a loop of them ends.
EXPORTED Error cudaEventQuery(Event* event) {
  Call call(__func__);
  if (!is_reached(event->mark) && !std::exchange(event->was_queried, true)) {
    return kNotReady;
  }
  return poll(call, event->mark);
}

/// Time does not pass on this device, so any two events are a millisecond apart.
EXPORTED Error cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  const Call call(__func__);
  *milliseconds = 1;
  return is_reached(start->mark) && is_reached(end->mark) ? kSuccess : fail(kNotReady);
}

/// While it is on, no wait ends on any thread but the main one.
EXPORTED void double_hold_other_threads(bool hold) {
  const Call call(nullptr);
  holds_other_threads = hold;
  progress.notify_all();
}

EXPORTED int double_held_threads() {
  const Call call(nullptr);
  return held_threads;
}

}  // namespace stoker::runtime_double
