// Two devices, with their streams, events and graphs.
//
// Work stays in its stream until the host waits for that stream, which is as late as CUDA allows.
// So a result that is read too early, work on the wrong stream, or an argument that is freed too
// soon shows as a wrong value.
#include <unistd.h>

#include <atomic>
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
  int device;
  std::deque<Work> queue{};
  size_t finished = 0;
  cudaGraph_t recording = nullptr;

  size_t issued() const { return finished + queue.size(); }
};
struct CUevent_st {
  cudaStream_t stream = nullptr;
  size_t after = 0;  // The event is reached when this many items of the stream have run.
};

namespace {

// The first two are the devices' null streams. No stream is destroyed, since Paddle frees memory at
// exit.
auto& streams = *new std::deque<CUstream_st>{{0}, {1}};
thread_local int current = 0;
std::atomic<int> executables = 0;
int waits = 0, major = 9;

CUstream_st& named(cudaStream_t stream) { return stream ? *stream : streams[current]; }

void run_until(CUstream_st& stream, size_t count) {
  const int callers = std::exchange(current, stream.device);
  as_device([&] {
    for (; stream.finished < count; ++stream.finished, stream.queue.pop_front()) {
      stream.queue.front()();
    }
  });
  current = callers;
}

}  // namespace

std::recursive_mutex& emulation::mutex() {
  static std::recursive_mutex one;
  return one;
}

int emulation::current_device() { return current; }
bool emulation::is_recording(cudaStream_t stream) { return stream && stream->recording; }
int emulation::capability() { return major; }

void emulation::run_all(int device) {
  for (CUstream_st& stream : streams) {
    if (stream.device == device && !stream.queue.empty()) run_until(stream, stream.issued());
  }
}

void emulation::fault(const char* message) {
  std::fprintf(stderr, "emulated GPU fault: %s, in block (%u, %u), thread %u\n", message,
               blockIdx.x, blockIdx.y, threadIdx.x);
  _exit(70);
}

void emulation::enqueue(cudaStream_t stream, Work work) {
  const Lock lock(mutex());
  if (is_recording(stream)) return stream->recording->nodes.push_back(std::move(work));
  named(stream).queue.push_back(std::move(work));
}

void emulation::enqueue_launch(cudaStream_t stream, Work work) {
  if (stream && stream->device != current) fault("a launch on another device's stream");
  enqueue(stream, std::move(work));
}

int emulatedExecutables() { return executables; }
int emulatedWaits() { return waits; }
void emulateCapability(int version) { major = version; }

int emulatedBacklog() {
  const Lock lock(mutex());
  size_t count = 0;
  for (const CUstream_st& stream : streams) count += stream.queue.size();
  return static_cast<int>(count);
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  constexpr const char* kTexts[] = {"no error",       "invalid argument",
                                    "out of memory",  "invalid launch configuration",
                                    "invalid device", "not permitted while capturing"};
  return kTexts[error];
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return cudaErrorInvalidDevice;
  current = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? 16 : major;
  return device >= 0 && device < kDevices ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaDeviceSynchronize() {
  const Lock lock(mutex());
  ++waits;
  run_all(current);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  const Lock lock(mutex());
  *stream = &streams.emplace_back(CUstream_st{current});
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Lock lock(mutex());
  if (is_recording(stream)) return cudaErrorStreamCaptureUnsupported;
  ++waits;
  run_until(named(stream), named(stream).issued());
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event) {
  const Lock lock(mutex());
  if (event->stream) enqueue(stream, [at = *event] { run_until(*at.stream, at.after); });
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

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Lock lock(mutex());
  *event = {&named(stream), named(stream).issued()};
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const Lock lock(mutex());
  if (!event->stream) return cudaSuccess;
  // Waiting for the newest work would leave a real device idle.
  waits += event->after == event->stream->issued();
  run_until(*event->stream, event->after);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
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
  for (const Work& node : target->nodes) enqueue_launch(stream, node);
  return cudaSuccess;
}
