// Loaded ahead of the core, this takes the Paddle ops' calls and runs them on the emulated GPU:
// it copies the tensors there, and the inputs and outputs back.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "core/paddle_fast.h"
#include "core/tensor.h"
#include "cuda_runtime.h"

namespace {

// Opened locally, since it has functions of the same names as this file.
template <class Function>
Function* emulated(const char* name) {
  static void* const library = dlopen(PF_EMULATED_PATH, RTLD_NOW);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) {
    std::fprintf(stderr, "%s\n", dlerror());
    std::abort();
  }
  return reinterpret_cast<Function*>(function);
}
#define EMULATED(function) emulated<decltype(function)>(#function)

size_t bytes_of(const pf_tensor& tensor) {
  size_t bytes = pf::element_size(tensor.dtype);
  for (int axis = 0; axis < tensor.rank; ++axis) bytes *= tensor.shape[axis];
  return bytes;
}

class Mirror {
 public:
  explicit Mirror(pf_call& host) : host_(host) {}

  ~Mirror() {
    for (const Block& b : blocks_) {
      if (b.home) EMULATED(cudaMemcpy)(b.home, b.memory, b.bytes, cudaMemcpyDeviceToHost);
      EMULATED(cudaFree)(b.memory);
    }
  }

  pf_status run(pf_status (*entry)(pf_call*)) {
    const auto inputs = upload(host_.inputs, host_.input_count, true);
    const auto weights = upload(host_.weights, host_.weight_count, false);
    pf_call call = host_;
    call.weights = weights.data();
    call.inputs = inputs.data();
    call.device = 0;
    call.allocate = allocate;
    call.owner = this;
    const pf_status status = entry(&call);
    std::memcpy(host_.message, call.message, sizeof call.message);
    return status;
  }

 private:
  struct Block {
    void* memory;
    size_t bytes;
    void* home;  // Where it goes after the call, if anywhere.
  };

  void* new_block(size_t bytes, void* home) {
    void* memory = nullptr;
    if (EMULATED(cudaMalloc)(&memory, bytes) != cudaSuccess) return nullptr;
    blocks_.push_back({memory, bytes, home});
    return memory;
  }

  // A tensor that is given twice, such as one that holds keys and values, stays one.
  std::vector<pf_tensor> upload(const pf_tensor* first, int count, bool written) {
    std::vector<pf_tensor> tensors(first, first + count);
    for (pf_tensor& tensor : tensors) {
      if (!tensor.data) continue;
      const size_t bytes = bytes_of(tensor);
      void*& copy = copies_[{tensor.data, bytes}];
      if (!copy) {
        copy = new_block(bytes, written ? tensor.data : nullptr);
        EMULATED(cudaMemcpy)(copy, tensor.data, bytes, cudaMemcpyHostToDevice);
      }
      tensor.data = copy;
    }
    return tensors;
  }

  static void* allocate(void* owner, int32_t output, const pf_tensor* like) {
    Mirror& self = *static_cast<Mirror*>(owner);
    if (output == PF_SCRATCH) return self.new_block(bytes_of(*like), nullptr);
    void* home = self.host_.allocate(self.host_.owner, output, like);
    return home ? self.new_block(bytes_of(*like), home) : nullptr;
  }

  pf_call& host_;
  std::vector<Block> blocks_;
  std::map<std::pair<void*, size_t>, void*> copies_;
};

pf_status run(pf_status (*entry)(pf_call*), pf_call* call) {
  static std::mutex mutex;  // The emulator serves one thread at a time.
  const std::lock_guard<std::mutex> lock(mutex);
  return Mirror(*call).run(entry);
}

}  // namespace

pf_status pf_forward(pf_call* call) { return run(EMULATED(pf_forward), call); }
pf_status pf_generate(pf_call* call) { return run(EMULATED(pf_generate), call); }
pf_status pf_score(pf_call* call) { return run(EMULATED(pf_score), call); }
pf_status pf_fingerprint(pf_call* call) { return run(EMULATED(pf_fingerprint), call); }
