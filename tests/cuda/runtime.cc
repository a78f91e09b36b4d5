// Device memory, streams, events and graphs, for one host thread.
//
// Work waits in a queue until the host synchronises, as late as CUDA would allow. So a result that
// is read without waiting for it, or an argument that dies too soon, shows as a wrong value.
#include <cuda_runtime.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <deque>
#include <map>
#include <utility>
#include <vector>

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

// Unmapped space on both sides of every allocation.
constexpr size_t kMoat = 1 << 20;
constexpr unsigned char kPoison = 0xff;

struct Allocation {
  unsigned char* pages;
  size_t page_bytes, bytes;
};

std::map<unsigned char*, Allocation> allocations;
std::deque<Work> queue;
size_t finished = 0;
int executables = 0, waits = 0;

void on_segmentation_fault(int) { emulation::fault("out-of-bounds access to device memory"); }

void run_until(size_t count) {
  struct sigaction handler{}, before{};
  handler.sa_handler = on_segmentation_fault;
  sigaction(SIGSEGV, &handler, &before);
  for (; finished < count; ++finished, queue.pop_front()) queue.front()();
  sigaction(SIGSEGV, &before, nullptr);
}

void run_all() { run_until(finished + queue.size()); }

bool on_device(const void* pointer, size_t bytes) {
  auto* first = static_cast<unsigned char*>(const_cast<void*>(pointer));
  auto owner = allocations.upper_bound(first);
  if (owner == allocations.begin()) return bytes == 0;
  --owner;
  return bytes == 0 || first + bytes <= owner->first + owner->second.bytes;
}

bool is_recording(cudaStream_t stream) { return stream && stream->recording; }

}  // namespace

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
  *value = attribute == cudaDevAttrMultiProcessorCount ? 16 : 9;
  return cudaSetDevice(device);
}

// The block ends within 16 bytes of the moat. cudaFree checks the slack on both sides of it.
cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  const size_t page = getpagesize(), rounded = (bytes + 15) / 16 * 16;
  const size_t page_bytes = (rounded / page + 1) * page;
  void* whole =
      mmap(nullptr, page_bytes + 2 * kMoat, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (whole == MAP_FAILED) return cudaErrorMemoryAllocation;
  unsigned char* pages = static_cast<unsigned char*>(whole) + kMoat;
  if (mprotect(pages, page_bytes, PROT_READ | PROT_WRITE) != 0) return cudaErrorMemoryAllocation;
  memset(pages, kPoison, page_bytes);
  *pointer = pages + page_bytes - rounded;
  allocations[pages + page_bytes - rounded] = {pages, page_bytes, bytes};
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  run_all();
  const auto entry = allocations.extract(static_cast<unsigned char*>(pointer));
  if (!entry) return cudaErrorInvalidValue;
  const Allocation& a = entry.mapped();
  const auto intact = [](unsigned char byte) { return byte == kPoison; };
  if (!std::all_of(a.pages, entry.key(), intact) ||
      !std::all_of(entry.key() + a.bytes, a.pages + a.page_bytes, intact)) {
    emulation::fault("out-of-bounds write beside a device buffer");
  }
  munmap(a.pages - kMoat, a.page_bytes + 2 * kMoat);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  *pointer = calloc(bytes, 1);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  if (!on_device(pointer, bytes)) return cudaErrorInvalidValue;
  emulation::enqueue(stream, [=] { memset(pointer, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* pointer, int value, size_t bytes) {
  return cudaMemsetAsync(pointer, value, bytes, nullptr);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const bool upload = kind == cudaMemcpyHostToDevice;
  if (!on_device(upload ? to : from, bytes)) return cudaErrorInvalidValue;
  if (is_recording(stream)) return cudaErrorStreamCaptureUnsupported;  // The memory is pageable.
  const auto* first = static_cast<const char*>(from);
  if (upload) {
    queue.push_back([to, staged = std::vector<char>(first, first + bytes)] {
      std::copy(staged.begin(), staged.end(), static_cast<char*>(to));
    });
  } else {
    queue.push_back([=] { std::copy_n(first, bytes, static_cast<char*>(to)); });
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t status = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  run_all();
  return status;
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
  for (const Work& node : target->nodes) emulation::enqueue(stream, node);
  return cudaSuccess;
}
