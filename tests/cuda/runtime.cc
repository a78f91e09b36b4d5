// Streams, events and graphs, for one host thread.
//
// Work waits in a queue until the host synchronises, as late as CUDA would allow. So a result that
// is read without waiting for it, or an argument that dies too soon, shows as a wrong value.
#include <unistd.h>

#include <cstdio>
#include <deque>
#include <utility>
#include <vector>

#include "emulator.h"

using namespace emulation;
using Work = std::function<void()>;

struct CUgraph_st {
  std::vector<Work> nodes;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
  cudaGraph_t recording = nullptr;
};
struct CUevent_st {
  size_t after = 0;  // It is reached when this much work has run.
};

namespace {

std::deque<Work> queue;
size_t finished = 0;
int executables = 0, waits = 0, major = 9;

void run_until(size_t count) {
  as_device([&] {
    for (; finished < count; ++finished, queue.pop_front()) queue.front()();
  });
}

}  // namespace

void emulation::run_all() { run_until(finished + queue.size()); }
bool emulation::is_recording(cudaStream_t stream) { return stream && stream->recording; }
int emulation::capability() { return major; }

void emulation::fault(const char* message) {
  std::fprintf(stderr, "emulated GPU fault: %s, in block (%u, %u), thread %u\n", message,
               blockIdx.x, blockIdx.y, threadIdx.x);
  _exit(70);
}

void emulation::enqueue(cudaStream_t stream, Work work) {
  if (is_recording(stream)) return stream->recording->nodes.push_back(std::move(work));
  queue.push_back(std::move(work));
}

int emulatedExecutables() { return executables; }
int emulatedWaits() { return waits; }
void emulateCapability(int version) { major = version; }

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  constexpr const char* kTexts[] = {"no error",       "invalid argument",
                                    "out of memory",  "invalid launch configuration",
                                    "invalid device", "not permitted while capturing"};
  return kTexts[error];
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? 16 : major;
  return cudaSetDevice(device);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (is_recording(stream)) return cudaErrorStreamCaptureUnsupported;
  ++waits;
  run_all();
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (!stream || stream->recording) return cudaErrorStreamCaptureUnsupported;
  stream->recording = new CUgraph_st;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (!is_recording(stream)) return cudaErrorInvalidValue;
  *graph = std::exchange(stream->recording, nullptr);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  event->after = finished + queue.size();
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  // Waiting for the newest work would leave a real device idle.
  waits += event->after == finished + queue.size();
  run_until(event->after);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph,
                                          unsigned long long) {
  ++executables;
  *made = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphExecUpdate(cudaGraphExec_t target, cudaGraph_t graph,
                                cudaGraphExecUpdateResultInfo*) {
  if (target->nodes.size() != graph->nodes.size()) return cudaErrorInvalidValue;
  target->nodes = graph->nodes;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t target) {
  --executables;
  delete target;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t target, cudaStream_t stream) {
  for (const Work& node : target->nodes) enqueue(stream, node);
  return cudaSuccess;
}
