// Records a step as a CUDA graph and replays it.
#pragma once

#include <list>

#include "core/kernels/backend.h"
#include "cuda/launcher.h"

namespace pf::cuda {

// A Replayer serves one device, and one thread at a time.
class Replayer {
 public:
  void repeat(const Loop& loop, Launcher& launcher);

 private:
  void prepare();
  cudaGraph_t record(const Loop& loop, Launcher& launcher);
  cudaGraphExec_t executable(cudaGraph_t graph, size_t signature);

  // Recording needs its own stream: on the caller's, other threads' work would be recorded too.
  cudaStream_t recording_stream_ = nullptr;
  cudaEvent_t step_done_[2] = {};
  int32_t* running_ = nullptr;  // Mapped host memory.
  cudaGraphExec_t latest_ = nullptr;
  std::list<std::pair<size_t, cudaGraphExec_t>> cache_;  // Most recently used first.
};

}  // namespace pf::cuda
