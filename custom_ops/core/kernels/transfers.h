// Moves many small arrays between the host and a device in few copies.
#pragma once

#include <cstring>

#include "core/kernels/backend.h"

namespace pf {

// The elements are multiples of four bytes. On the CPU each copy is made at once. Elsewhere they
// wait for `flush`, and no two of those that wait may overlap.
class Transfers {
 public:
  explicit Transfers(Backend& backend);

  // `from` may be overwritten once this returns.
  template <class T>
  void upload(T* to, const T* from, int64_t count) {
    copy(to, from, count * sizeof(T), true);
  }

  // `to` must stay in place until the flush.
  template <class T>
  void download(T* to, const T* from, int64_t count) {
    copy(to, from, count * sizeof(T), false);
  }

  void flush();

 private:
  void copy(void* to, const void* from, int64_t bytes, bool uploads) {
    if (bytes == 0) return;
    staging_ ? stage(to, from, bytes, uploads) : void(std::memcpy(to, from, bytes));
  }
  void stage(void* to, const void* from, int64_t bytes, bool uploads);

  Backend& backend_;
  const Buffer staging_;  // The list of copies, and then their words.
  bool uploads_ = false;
  std::vector<CopyAll::Copy> copies_;
  std::vector<int32_t> words_;
  std::vector<void*> destinations_;  // Of downloads.
};

// A host array that kernels can read. On a device it is a copy, whose memory only grows.
template <class T>
class Mirror {
 public:
  // On the CPU the result is the array's own data.
  const T* of(Backend& backend, const std::vector<T>& values) {
    if (backend.is_host()) return values.data();
    if (values.size() > capacity_) {
      copy_ = backend.buffer<T>(2 * values.size());
      capacity_ = 2 * values.size();
    }
    backend.upload(copy_.get(), values);
    return copy_.get();
  }

 private:
  std::shared_ptr<T> copy_;
  size_t capacity_ = 0;
};

}  // namespace pf
