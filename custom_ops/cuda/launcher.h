// Launching kernels, and the CUDA side of each contract.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <functional>

#include "core/base/error.h"
#include "core/kernels/attention.h"
#include "core/kernels/experts.h"
#include "core/search/search.h"

namespace pf::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // The next call must not see it again.
  fail(status == cudaErrorMemoryAllocation ? PF_OUT_OF_MEMORY : PF_FAILED, "CUDA failed while ",
       doing, ": ", cudaGetErrorString(status));
}

class Blas;

struct Launcher {
  cudaStream_t stream;
  int multiprocessors;
  int capability;     // The major version.
  bool starts_early;  // See kernels_may_start_early.
  Blas* blas;
  std::function<char*(int64_t bytes)> scratch;  // One request per kernel contract at most.
  // This is not part of `scratch`, where each outgrown block would keep a copy until the call ends.
  std::function<char*(int64_t bytes)> blas_workspace;

  // Our first kernel must not start early: it may follow a caller's kernel that writes weights.
  bool follows_own_kernel = false;

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), dim3 blocks, int threads, size_t shared_bytes,
              const Arguments&... arguments) {
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{blocks, dim3(threads), shared_bytes,
                                    stream, &early,        starts_early && follows_own_kernel};
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
    follows_own_kernel = true;
  }
};

// A block size with a thread for each item, in whole warps, but at most `most`.
inline int threads_for(int64_t items, int most = 256) {
  return static_cast<int>(std::min<int64_t>(round_up(items, 32), most));
}

inline bool is_aligned(const Matrix& w) { return reinterpret_cast<uintptr_t>(w.data) % 16 == 0; }

void embed(const Embed&, Launcher&);
void normalize(const Normalize&, Launcher&);
void rotate(const Rotate&, Launcher&);
void apply_lengths(const ApplyLengths&, Launcher&);
void append(const Append&, Launcher&);
void convert(const Convert&, Launcher&);
void copy_all(const CopyAll&, Launcher&);
void fingerprint(const Fingerprint&, Launcher&);
void attention_probabilities(const AttentionProbabilities&, Launcher&);
void top_k(const TopK&, Launcher&);
void sample(const Sample&, Launcher&);

void linear_of_few_rows(const Linear&, Launcher&);
void linear_of_many_rows(const Linear&, Launcher&);

void limit_capacity(const LimitCapacity&, Launcher&);
void sort_by_expert(const Routing&, Launcher&);
void expert_linear(const ExpertLinear&, Launcher&);
void mix_experts(const MixExperts&, Launcher&);

// Also does `appended`, if given. That needs one_token_per_sequence and contiguous heads.
void attend_by_row(const Attend&, Launcher&, const Append* appended = nullptr);
void attend_by_tile(const Attend&, Launcher&);
constexpr int kMaxTileHeadSize = 128;

void schedule(const SearchBatch&, Launcher&);
void process_logits(Processor, const SearchBatch&, Rows logits, int rows, Launcher&);
void set_floors(const SearchBatch&, Launcher&);
void advance(const SearchBatch&, Launcher&);

// Whether a kernel may be launched while its predecessor runs: the code that the device has loaded
// must hold the wait, which code compiled from older PTX does not, and graphs need CUDA 12.3.
bool kernels_may_start_early();

// *to = *from, where `to` is mapped host memory.
void publish(const int32_t* from, int32_t* to, Launcher&);

}  // namespace pf::cuda
