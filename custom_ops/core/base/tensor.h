// Checks and arithmetic on the tensors that cross the C interface.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <string_view>
#include <vector>

#include "core/base/error.h"

std::ostream& operator<<(std::ostream& out, const pf_tensor& tensor);

namespace pf {

using Tensor = pf_tensor;
using Shape = std::initializer_list<int64_t>;

// In a Shape, this matches an axis of any size.
constexpr int64_t kAny = -1;

// No count of rows, columns or positions is larger, so a sum of a few fits int32 and a product of
// two fits int64.
constexpr int kMaxSize = 1 << 28;

// In the order of pf_dtype.
constexpr std::string_view kDtypeNames[] = {"float32", "float16", "bfloat16",
                                            "int32",   "int64",   "uint8"};

constexpr int element_size(int dtype) {
  constexpr int kSizes[] = {4, 2, 2, 4, 8, 1};
  return kSizes[dtype];
}

constexpr bool is_float(int dtype) { return dtype <= PF_BFLOAT16; }

// Multiplies sizes, and fails if no memory could hold that many elements.
int64_t product(Shape sizes);

// Multiplies sizes into a count of rows or columns, and fails if it is above kMaxSize.
int checked_size(std::string_view what, Shape sizes);

int64_t element_count(const Tensor& tensor);
inline int64_t byte_count(const Tensor& tensor) {
  return element_count(tensor) * element_size(tensor.dtype);
}
Tensor tensor_like(int dtype, Shape shape);
bool has_shape(const Tensor& tensor, Shape shape);
void require_shape(std::string_view name, const Tensor& tensor, Shape shape);
void require_float(std::string_view name, const Tensor& tensor);
void require_integer(std::string_view name, const Tensor& tensor);

// The weights or the inputs of a call. `take` validates a tensor and marks it as used.
class TensorList {
 public:
  TensorList(const char* noun, const Tensor* tensors, int count);
  int size() const { return static_cast<int>(used_.size()); }
  const Tensor& take(int index);
  void require_all_used() const;

 private:
  const char* noun_;
  const Tensor* tensors_;
  std::vector<bool> used_;
};

}  // namespace pf
