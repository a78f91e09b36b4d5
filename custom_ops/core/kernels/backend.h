// What the core asks of a device: memory, the kernels, and a way to repeat a step.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "core/base/allocator.h"
#include "core/base/arena.h"
#include "core/kernels/attention.h"
#include "core/kernels/drafting.h"
#include "core/kernels/experts.h"

namespace pf {

struct SearchBatch;
enum class Processor;

using Clock = std::chrono::steady_clock;

// At least one step runs.
struct Loop {
  // Issues the same kernels with the same arguments every time, so a GPU may record and replay it.
  std::function<void()> step;
  const int32_t* running;  // Back-end memory. Steps after it reaches zero change nothing.
  int max_steps;
  Clock::time_point deadline;
  size_t signature;  // Equal for steps that are likely to issue the same kernels.
  bool unchanged;    // Even the arguments are those of this back end's last loop.
};

// Serves one thread at a time, within a DeviceScope. Kernels run in order, perhaps after their
// method returns, and are never given zero rows.
class Backend {
 public:
  explicit Backend(Allocator& allocator) : allocator_(allocator) {}
  Backend(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual void embed(const Embed&) = 0;
  virtual void normalize(const Normalize&) = 0;
  virtual void rotate(const Rotate&) = 0;
  virtual void linear(const Linear&) = 0;
  virtual void limit_capacity(const LimitCapacity&) = 0;
  virtual void sort_by_expert(const Routing&) = 0;
  virtual void expert_linear(const ExpertLinear&) = 0;
  virtual void mix_experts(const MixExperts&) = 0;
  virtual void apply_lengths(const ApplyLengths&) = 0;
  virtual void append(const Append&) = 0;
  virtual void attend(const Attend&) = 0;
  virtual void attention_probabilities(const AttentionProbabilities&) = 0;
  virtual void top_k(const TopK&) = 0;
  virtual void sample(const Sample&) = 0;
  virtual void convert(const Convert&) = 0;
  virtual void fingerprint(const Fingerprint&) = 0;

  // Both use the same cache, and each row appends the last key that it sees, so they can be fused.
  virtual void append_and_attend(const Append& appended, const Attend& attention) {
    append(appended);
    attend(attention);
  }

  // The product stores the TopK's logits, without a gate. A back end may leave them unwritten.
  virtual void linear_top_k(const Linear& product, const TopK& top) {
    linear(product);
    top_k(top);
  }

  // The kernels that run the rules of search/. `schedule` returns the step's number of rows.
  virtual int schedule(const SearchBatch&) = 0;
  virtual void process_logits(Processor, const SearchBatch&, Rows logits, int rows) = 0;
  virtual void set_floors(const SearchBatch&) = 0;
  virtual void advance(const SearchBatch&) = 0;

  // How many steps should run before the host looks at their results. A back end that returns more
  // than one has its own memory, and these two methods.
  virtual int steps_per_run() const { return 1; }
  virtual void repeat(const Loop&) {}
  virtual void copy_all(const CopyAll&) {}

  // The best size of a prefill pass, for a stack that multiplies each token by `weights` weights.
  virtual int tokens_per_pass(int64_t weights) const = 0;

  // How many draft tokens a step of one token can add at little cost. A back end that returns more
  // than zero keeps its data in host memory, lets each step issue different kernels, and has the
  // kernels of drafting.h.
  virtual int max_draft_tokens() const { return 0; }
  static constexpr int kMostTokensPerStep = 64;  // Of one sequence, with its drafts.
  virtual void quantise(const Quantise&) {}
  virtual void sketch(const Sketch&) {}
  virtual void shortlist(const Shortlist&) {}

  virtual void clear(void* memory, int64_t bytes) = 0;

  // When these return, a host source may be overwritten and a host destination is complete.
  virtual void copy_to_device(void* to, const void* from, int64_t bytes) = 0;
  virtual void copy_to_host(void* to, const void* from, int64_t bytes) = 0;

  // On any other device, a download waits for all the kernels before it.
  bool is_host() const { return allocator_.device() == PF_CPU; }

  // Asks the caller for the output of this number, within the memory limit.
  void* allocate(int output, const Tensor& like) { return allocator_.output(output, like); }

  template <class T>
  std::shared_ptr<T> buffer(int64_t count) {
    const Buffer bytes = allocator_.take(product({count, sizeof(T)}));
    return {bytes, reinterpret_cast<T*>(bytes.get())};
  }

  // Uninitialised memory that lasts as long as the back end.
  template <class T>
  T* temporary(int64_t count) {
    return static_cast<T*>(temporaries_.emplace_back(buffer<T>(count)).get());
  }

  // Calls lay_out(arena) once to measure, and again with a new block, which it returns.
  template <class LayOut>
  Buffer block_for(LayOut lay_out) {
    Arena measure;
    lay_out(measure);
    Buffer block = buffer<char>(measure.used());
    Arena arena(block.get());
    lay_out(arena);
    return block;
  }

  template <class T>
  void upload(T* to, const std::vector<T>& values) {
    if (!values.empty()) copy_to_device(to, values.data(), values.size() * sizeof(T));
  }

  template <class T>
  T* upload(const std::vector<T>& values) {
    T* to = temporary<T>(values.size());
    upload(to, values);
    return to;
  }

  template <class T>
  void write_output(int output, const Tensor& like, const std::vector<T>& values) {
    upload(static_cast<T*>(allocate(output, like)), values);
  }

  template <class T>
  std::vector<T> download(const T* from, int64_t count) {
    std::vector<T> values(count);
    if (count > 0) copy_to_host(values.data(), from, count * sizeof(T));
    return values;
  }

  std::vector<int64_t> download_integers(std::string_view name, const Tensor& tensor);

  // The tensor's own data if it is float32, else a widened copy.
  float* as_float32(std::string_view name, const Tensor& tensor);

 private:
  friend class DeviceScope;
  virtual void enter(void* /*stream*/) {}
  virtual void leave() {}

  Allocator& allocator_;
  std::vector<std::shared_ptr<void>> temporaries_;
};

// While it lives, the back end's device is this thread's current one, and kernels go to `stream`.
class DeviceScope {
 public:
  DeviceScope(Backend& backend, void* stream) : backend_(backend) { backend.enter(stream); }
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() { backend_.leave(); }

 private:
  Backend& backend_;
};

// Scratch memory for one kernel at a time. It only grows, so a loop soon stops allocating.
class Scratch {
 public:
  static constexpr int kAlignment = 256;  // cuBLAS asks this of its workspace.

  explicit Scratch(Backend& backend) : backend_(backend) {}
  char* operator()(int64_t bytes);

 private:
  Backend& backend_;
  char* memory_ = nullptr;
  int64_t bytes_ = 0;
};

// The back end of the allocator's device. `threads` of zero asks for the default.
std::unique_ptr<Backend> make_backend(Allocator& allocator, int threads);

std::unique_ptr<Backend> make_cpu_backend(Allocator& allocator, int threads);
std::string describe_cpu();

std::unique_ptr<Backend> make_cuda_backend(Allocator& allocator);
int swap_cuda_device(std::string_view type, int device);

}  // namespace pf
