#include "cuda/replay.h"

#include <memory>
#include <utility>

#include "core/base/interrupt.h"

namespace pf::cuda {
namespace {

constexpr size_t kCachedGraphs = 8;

}  // namespace

void Replayer::prepare() {
  const char* doing = "preparing the generation loop";
  if (!recording_stream_) {
    check(cudaStreamCreateWithFlags(&recording_stream_, cudaStreamNonBlocking), doing);
  }
  for (cudaEvent_t& event : step_done_) {
    if (!event) check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), doing);
  }
  if (!running_) {
    check(cudaHostAlloc(reinterpret_cast<void**>(&running_), sizeof *running_, cudaHostAllocMapped),
          doing);
  }
}

cudaGraph_t Replayer::record(const Loop& loop, Launcher& launcher) {
  // The mode is relaxed because the step may take scratch memory from the caller's allocator.
  check(cudaStreamBeginCapture(recording_stream_, cudaStreamCaptureModeRelaxed),
        "recording a step");
  const cudaStream_t callers = std::exchange(launcher.stream, recording_stream_);
  cudaGraph_t graph = nullptr;
  const auto stop = [&] {
    launcher.stream = callers;
    return cudaStreamEndCapture(recording_stream_, &graph);
  };
  try {
    launcher.follows_own_kernel = false;
    loop.step();
    publish(loop.running, running_, launcher);
  } catch (...) {
    if (stop() == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  check(stop(), "recording a step");
  return graph;
}

// A step is recorded anew whenever its rows change, so a graph never holds old pointers. The cache
// only saves building the executable: giving an old one new arguments is several times cheaper.
cudaGraphExec_t Replayer::executable(cudaGraph_t graph, size_t signature) {
  const auto found = std::find_if(cache_.begin(), cache_.end(),
                                  [&](const auto& entry) { return entry.first == signature; });
  if (found != cache_.end()) {
    cache_.splice(cache_.begin(), cache_, found);
    cudaGraphExecUpdateResultInfo result;
    if (cudaGraphExecUpdate(found->second, graph, &result) == cudaSuccess) return found->second;
    cudaGetLastError();
    cudaGraphExecDestroy(found->second);
    cache_.erase(found);
  }
  if (cache_.size() == kCachedGraphs) {
    cudaGraphExecDestroy(cache_.back().second);
    cache_.pop_back();
  }
  cudaGraphExec_t made = nullptr;
  check(cudaGraphInstantiateWithFlags(&made, graph, 0), "building a step's graph");
  return cache_.emplace_front(signature, made).second;
}

void Replayer::repeat(const Loop& loop, Launcher& launcher) {
  prepare();
  if (!loop.unchanged) {
    const std::unique_ptr<CUgraph_st, cudaError_t (*)(cudaGraph_t)> graph(record(loop, launcher),
                                                                          cudaGraphDestroy);
    latest_ = executable(graph.get(), loop.signature);
  }
  // The flag is read one step late, so the device always has its next step waiting.
  for (int launched = 0; launched < loop.max_steps; ++launched) {
    check(cudaGraphLaunch(latest_, launcher.stream), "launching a step");
    check(cudaEventRecord(step_done_[launched % 2], launcher.stream), "launching a step");
    if (launched > 0) {
      check(cudaEventSynchronize(step_done_[(launched - 1) % 2]), "running a step");
      if (*static_cast<volatile int32_t*>(running_) == 0) break;
    }
    if (Clock::now() >= loop.deadline) break;
    if (is_interrupted()) {
      // The step in flight writes `running_`, which the next call may borrow.
      check(cudaStreamSynchronize(launcher.stream), "running a step");
      fail_interrupted();
    }
  }
}

}  // namespace pf::cuda
