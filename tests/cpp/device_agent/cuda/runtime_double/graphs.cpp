// Captures one stream's work, and replays it.

#include <set>
#include <utility>

#include "runtime.h"

namespace stoker::runtime_double {
namespace {

/// The values of `cudaStreamCaptureMode`.
enum Mode : int { kGlobal, kThreadLocal, kRelaxed };

// NOLINTBEGIN(bugprone-throwing-static-initialization)
auto& captures = *new std::set<Graph*>;
// NOLINTEND(bugprone-throwing-static-initialization)
thread_local int thread_mode = kGlobal;
thread_local Graph* own_capture = nullptr;

int capture_status(const Stream& stream) {
  if (stream.capture == nullptr) {
    return 0;
  }
  return stream.capture->is_spoiled ? 2 : 1;
}

}  // namespace

bool spoils_capture() {
  bool spoils = false;
  for (Graph* graph : captures) {
    const bool is_own = graph == own_capture && thread_mode != kRelaxed;
    if (is_own || (graph->is_global && thread_mode == kGlobal)) {
      spoils = graph->is_spoiled = true;
    }
  }
  return spoils;
}

EXPORTED Error cudaThreadExchangeStreamCaptureMode(int* mode) {
  const Call call(__func__);
  std::swap(*mode, thread_mode);
  return kSuccess;
}

/// The driver's name for it.
EXPORTED Error cuThreadExchangeStreamCaptureMode(int* mode) {
  return cudaThreadExchangeStreamCaptureMode(mode);
}

EXPORTED Error cudaStreamBeginCapture(Stream* stream, int mode) {
  const Call call(__func__);
  auto* graph = stream_of(stream).capture = new Graph{.is_global = mode == kGlobal};
  captures.insert(graph);
  own_capture = mode == kRelaxed ? nullptr : graph;
  return kSuccess;
}

EXPORTED Error cudaStreamEndCapture(Stream* stream, Graph** graph) {
  const Call call(__func__);
  *graph = std::exchange(stream_of(stream).capture, nullptr);
  captures.erase(*graph);
  own_capture = nullptr;
  return (*graph)->is_spoiled ? fail(kCaptureSpoiled) : kSuccess;
}

EXPORTED Error cudaStreamIsCapturing(Stream* stream, int* status) {
  const Call call(__func__);
  *status = capture_status(stream_of(stream));
  return kSuccess;
}

/// The arguments after `graph` differ between releases, and are left as they are.
EXPORTED Error cudaStreamGetCaptureInfo(Stream* stream, int* status, uint64_t* id, Graph** graph) {
  const Call call(__func__);
  *status = capture_status(stream_of(stream));
  if (id != nullptr) {
    *id = reinterpret_cast<uintptr_t>(stream_of(stream).capture);
  }
  if (graph != nullptr) {
    *graph = stream_of(stream).capture;
  }
  return kSuccess;
}

/// Its name in CUDA 12.
EXPORTED Error cudaStreamGetCaptureInfo_v2(Stream* stream, int* status, uint64_t* id,
                                           Graph** graph) {
  return cudaStreamGetCaptureInfo(stream, status, id, graph);
}

EXPORTED Error cudaGraphGetNodes(Graph* graph, void*, std::size_t* number) {
  const Call call(__func__);
  *number = graph->work.size();
  return kSuccess;
}

EXPORTED Error cudaGraphInstantiateWithFlags(Graph** executable, Graph* graph, uint64_t) {
  const Call call(__func__);
  *executable = new Graph(*graph);
  return kSuccess;
}

EXPORTED Error cudaGraphLaunch(Graph* executable, Stream* stream) {
  const Call call(__func__);
  for (const Work& work : executable->work) {
    enqueue(stream_of(stream), work);
  }
  return kSuccess;
}

/// The graph is kept, so that no later capture has its address for an id.
EXPORTED Error cudaGraphDestroy(Graph* graph) {
  const Call call(__func__);
  graph->work.clear();
  return kSuccess;
}

EXPORTED Error cudaGraphExecDestroy(Graph* executable) {
  const Call call(__func__);
  delete executable;
  return kSuccess;
}

}  // namespace stoker::runtime_double
