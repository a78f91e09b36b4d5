#include "core/base/allocator.h"

#include <cstdlib>
#include <tuple>

#include "core/base/basics.h"

namespace pf {

void require_memory(const Limit& megabytes, int64_t bytes) {
  const int64_t needed = ceil_div(bytes, 1000000);
  megabytes.check(needed, "this batch, beam and length need at least ", needed, " MB");
}

Allocator::Allocator(const pf_call& call, pf_release release)
    : device_(call.device),
      allocate_(call.allocate),
      release_(release),
      owner_(call.owner),
      limit_(Limit::megabytes(call.device == PF_CPU)) {}

char* Allocator::obtain(int number, const Tensor& like, int64_t bytes) {
  require(allocate_ || (device_ == PF_CPU && number == PF_SCRATCH),
          "a call with outputs, or on a GPU, needs an allocate function");
  require_memory(limit_, used_ + bytes);
  // Freed blocks of aligned_alloc never fit a request of the same size, so `take` aligns them.
  void* memory = allocate_ ? allocate_(owner_, number, &like) : std::malloc(bytes + kCacheLine);
  if (!memory && bytes > 0) {
    fail(PF_OUT_OF_MEMORY, "out of ", device_ == PF_CPU ? "host" : "GPU", " memory for ", bytes,
         " bytes; use a smaller batch, beam or length limit");
  }
  used_ += bytes;
  return static_cast<char*>(memory);
}

void* Allocator::output(int number, const Tensor& like) {
  return obtain(number, like, product({element_count(like), element_size(like.dtype)}));
}

Buffer Allocator::take(int64_t bytes) {
  if (bytes == 0) return {};
  char* memory;
  if (const auto kept = returned_.lower_bound(bytes);
      kept != returned_.end() && kept->first <= 2 * bytes) {
    std::tie(bytes, memory) = *kept;
    returned_.erase(kept);
  } else {
    memory = obtain(PF_SCRATCH, tensor_like(PF_UINT8, {bytes}), bytes);
  }
  const auto give_back = [this, bytes, memory](char*) {
    if (allocate_ && !release_) return void(returned_.emplace(bytes, memory));
    allocate_ ? release_(owner_, memory) : std::free(memory);
    used_ -= bytes;
  };
  return {memory + (allocate_ ? 0 : -reinterpret_cast<uintptr_t>(memory) % kCacheLine), give_back};
}

}  // namespace pf
