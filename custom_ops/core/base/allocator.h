// The device memory of a call or a session: who gives it, and how much may be in use.
#pragma once

#include <map>
#include <memory>

#include "core/base/limit.h"
#include "core/base/tensor.h"

namespace pf {

// Uninitialised memory, which goes back to its allocator with its last owner.
using Buffer = std::shared_ptr<char>;

// It serves one thread at a time, and outlives its buffers.
class Allocator {
 public:
  // Without `release`, the caller frees all at the end, and returned buffers are kept for reuse.
  // A call on the CPU that has no `allocate` gets the C library's memory.
  explicit Allocator(const pf_call& call, pf_release release = nullptr);
  Allocator(const Allocator&) = delete;

  Buffer take(int64_t bytes);
  void* output(int number, const Tensor& like);

  int device() const { return device_; }
  int64_t used() const { return used_; }
  // So many of the bytes in use count as weights from now on, and are never returned before the
  // end.
  void set_aside(int64_t bytes) { used_ -= bytes; }
  void set_limit(const Limit& megabytes) { limit_ = megabytes; }

 private:
  char* obtain(int number, const Tensor& like, int64_t bytes);

  const int device_;
  const decltype(pf_call::allocate) allocate_;
  const pf_release release_;
  void* const owner_;
  Limit limit_;
  int64_t used_ = 0;
  std::multimap<int64_t, char*> returned_;  // By size.
};

// Fails with PF_OUT_OF_MEMORY if so many bytes are over the limit.
void require_memory(const Limit& megabytes, int64_t bytes);

}  // namespace pf
