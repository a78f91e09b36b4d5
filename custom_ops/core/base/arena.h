#pragma once

#include "core/base/basics.h"
#include "core/base/tensor.h"

namespace pf {

// Divides one block of memory into arrays. Without a block it only adds up their size, so the same
// layout code runs twice: once to learn how much to allocate, and once to get the pointers.
class Arena {
 public:
  explicit Arena(void* block = nullptr) : block_(static_cast<char*>(block)) {}

  template <class T>
  T* take(Shape shape) {
    const int64_t offset = used_;
    used_ = product({used_ + round_up(product({product(shape), sizeof(T)}), kCacheLine)});
    return block_ ? reinterpret_cast<T*>(block_ + offset) : nullptr;
  }

  int64_t used() const { return used_; }

 private:
  char* block_;
  int64_t used_ = 0;
};

}  // namespace pf
