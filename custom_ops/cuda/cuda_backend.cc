// The CUDA back end: the device, its long-lived handles, and the choice among kernels.
#include <map>
#include <mutex>

#include "core/kernels/backend.h"
#include "cuda/blas.h"
#include "cuda/replay.h"

// Paddle's name for this runtime's devices. A build against an emulated runtime defines another.
#ifndef PF_DEVICE_TYPE
#define PF_DEVICE_TYPE "gpu"
#endif

namespace pf::cuda {
namespace {

// These handles are slow to create, so they are pooled. A back end that needs them borrows one set.
struct Handles {
  Blas blas;
  Replayer replayer;
};

class HandlePool {
 public:
  // Never destroyed: CUDA may be gone by the time the process runs its destructors.
  static HandlePool& instance() {
    static auto* pool = new HandlePool;
    return *pool;
  }

  Handles* borrow(int device) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto entry = idle_.extract(device);
    return entry ? entry.mapped() : new Handles;
  }

  void give_back(int device, Handles* handles) {
    const std::lock_guard<std::mutex> lock(mutex_);
    idle_.emplace(device, handles);
  }

 private:
  std::mutex mutex_;
  std::multimap<int, Handles*> idle_;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(Allocator& allocator) : Backend(allocator), device_(allocator.device()) {
    const char* doing = "opening the GPU";
    check(
        cudaDeviceGetAttribute(&launcher_.multiprocessors, cudaDevAttrMultiProcessorCount, device_),
        doing);
    check(cudaDeviceGetAttribute(&launcher_.capability, cudaDevAttrComputeCapabilityMajor, device_),
          doing);
    const DeviceScope scope(*this, nullptr);
    launcher_.starts_early = kernels_may_start_early();
    launcher_.scratch = Scratch(*this);
    launcher_.blas_workspace = Scratch(*this);
  }

  ~CudaBackend() override {
    if (handles_) HandlePool::instance().give_back(device_, handles_);
  }

  void embed(const Embed& a) override { cuda::embed(a, launcher_); }
  void normalize(const Normalize& a) override { cuda::normalize(a, launcher_); }
  void rotate(const Rotate& a) override { cuda::rotate(a, launcher_); }
  void limit_capacity(const LimitCapacity& a) override { cuda::limit_capacity(a, launcher_); }
  void sort_by_expert(const Routing& a) override { cuda::sort_by_expert(a, launcher_); }
  void mix_experts(const MixExperts& a) override { cuda::mix_experts(a, launcher_); }
  void apply_lengths(const ApplyLengths& a) override { cuda::apply_lengths(a, launcher_); }
  void append(const Append& a) override { cuda::append(a, launcher_); }
  void attention_probabilities(const AttentionProbabilities& a) override {
    cuda::attention_probabilities(a, launcher_);
  }
  void top_k(const TopK& a) override { cuda::top_k(a, launcher_); }
  void sample(const Sample& a) override { cuda::sample(a, launcher_); }
  void convert(const Convert& a) override { cuda::convert(a, launcher_); }
  void fingerprint(const Fingerprint& a) override { cuda::fingerprint(a, launcher_); }
  void set_floors(const SearchBatch& s) override { cuda::set_floors(s, launcher_); }
  void advance(const SearchBatch& s) override { cuda::advance(s, launcher_); }

  void copy_all(const CopyAll& a) override { cuda::copy_all(a, launcher_); }

  // The host's turn between two runs leaves the device idle for about as long as a small step.
  int steps_per_run() const override { return 32; }

  void repeat(const Loop& loop) override {
    borrow_handles();
    handles_->blas.start();  // This allocates and synchronises, so it must precede the recording.
    handles_->replayer.repeat(loop, launcher_);
  }

  void expert_linear(const ExpertLinear& a) override {
    require(is_aligned(a.linear.weight), "the experts' weights must be aligned to 16 bytes");
    cuda::expert_linear(a, launcher_);
  }

  void linear(const Linear& a) override {
    if (a.gate.data) {
      linear(a.ungated());
      return linear(a.gating());
    }
    require(is_aligned(a.weight) || !a.weight.is_quantised(),
            "quantised weights must be aligned to 16 bytes");
    borrow_handles();
    constexpr int kFewRows = 16;
    // cuBLAS has no bfloat16 before compute capability 8.0.
    const bool supported = a.weight.dtype != PF_BFLOAT16 || launcher_.capability >= 8;
    (a.rows > kFewRows && supported ? linear_of_many_rows : linear_of_few_rows)(a, launcher_);
  }

  void attend(const Attend& a) override {
    checked_size("rows x heads", {a.rows, a.heads});
    if (a.visible.is_prefill && a.cache.head_size <= kMaxTileHeadSize)
      return attend_by_tile(a, launcher_);
    attend_by_row(a, launcher_);
  }

  void append_and_attend(const Append& appended, const Attend& a) override {
    if (!a.visible.one_token_per_sequence || !a.cache.has_contiguous_heads()) {
      return Backend::append_and_attend(appended, a);
    }
    checked_size("rows x heads", {a.rows, a.heads});
    attend_by_row(a, launcher_, &appended);
  }

  int schedule(const SearchBatch& s) override {
    cuda::schedule(s, launcher_);
    return s.total_beams();
  }

  void process_logits(Processor processor, const SearchBatch& s, Rows logits, int rows) override {
    cuda::process_logits(processor, s, logits, rows, launcher_);
  }

  int tokens_per_pass(int64_t) const override { return 2048; }

  void clear(void* memory, int64_t bytes) override {
    check(cudaMemsetAsync(memory, 0, bytes, launcher_.stream), "clearing memory");
  }

  // No wait is needed: CUDA copies pageable memory to its own buffer before it returns.
  void copy_to_device(void* to, const void* from, int64_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, launcher_.stream),
          "copying to the GPU");
  }

  void copy_to_host(void* to, const void* from, int64_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, launcher_.stream),
          "copying from the GPU");
    check(cudaStreamSynchronize(launcher_.stream), "running kernels");
  }

 private:
  void borrow_handles() {
    if (handles_) return;
    handles_ = HandlePool::instance().borrow(device_);
    launcher_.blas = &handles_->blas;
  }

  void enter(void* stream) override {
    callers_device_ = swap_cuda_device(PF_DEVICE_TYPE, device_);
    launcher_.stream = static_cast<cudaStream_t>(stream);
    launcher_.follows_own_kernel = false;
  }

  void leave() override {
    if (callers_device_ != device_) cudaSetDevice(callers_device_);
  }

  const int device_;
  int callers_device_ = 0;
  Handles* handles_ = nullptr;
  Launcher launcher_{};
};

}  // namespace
}  // namespace pf::cuda

int pf::swap_cuda_device(std::string_view type, int device) {
  require(type == PF_DEVICE_TYPE, "the weights are on ", type, ":", device,
          "; paddle_fast runs only on the CPU and on NVIDIA GPUs");
  int earlier = 0;
  cuda::check(cudaGetDevice(&earlier), "opening the GPU");
  cuda::check(cudaSetDevice(device), "opening the GPU");
  return earlier;
}

std::unique_ptr<pf::Backend> pf::make_cuda_backend(Allocator& allocator) {
  return std::make_unique<cuda::CudaBackend>(allocator);
}
