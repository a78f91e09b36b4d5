#include "core/kernels/backend.h"

#include <algorithm>

namespace pf {

std::vector<int64_t> Backend::download_integers(std::string_view name, const Tensor& tensor) {
  require_integer(name, tensor);
  const int64_t count = element_count(tensor);
  if (tensor.dtype == PF_INT64) return download(static_cast<const int64_t*>(tensor.data), count);
  const auto narrow = download(static_cast<const int32_t*>(tensor.data), count);
  return {narrow.begin(), narrow.end()};
}

float* Backend::as_float32(std::string_view name, const Tensor& tensor) {
  require_float(name, tensor);
  const int64_t count = element_count(tensor);
  if (tensor.dtype == PF_FLOAT32 || count == 0) return static_cast<float*>(tensor.data);
  float* wide = temporary<float>(count);
  convert({.from = tensor.data,
           .to = wide,
           .from_dtype = tensor.dtype,
           .to_dtype = PF_FLOAT32,
           .count = count});
  return wide;
}

char* Scratch::operator()(int64_t bytes) {
  if (bytes > bytes_) {
    bytes_ = std::max(bytes, bytes_ * 3 / 2);
    char* block = backend_.temporary<char>(bytes_ + kAlignment);
    memory_ = block + -reinterpret_cast<uintptr_t>(block) % kAlignment;
  }
  return memory_;
}

}  // namespace pf
