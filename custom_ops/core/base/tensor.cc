#include "core/base/tensor.h"

#include <algorithm>

namespace {

std::string shape_text(const int64_t* first, const int64_t* last) {
  std::string text = "[";
  for (const int64_t* size = first; size != last; ++size) {
    if (size != first) text += ", ";
    text += *size == pf::kAny ? "*" : std::to_string(*size);
  }
  return text + "]";
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const pf_tensor& tensor) {
  return out << pf::kDtypeNames[tensor.dtype] << " "
             << shape_text(tensor.shape, tensor.shape + tensor.rank);
}

namespace pf {

int64_t product(Shape sizes) {
  int64_t result = 1;
  for (int64_t size : sizes) {
    if (__builtin_mul_overflow(result, size, &result) || result > (int64_t{1} << 48)) {
      fail(PF_OUT_OF_MEMORY, "a buffer of ", shape_text(sizes.begin(), sizes.end()),
           " elements is larger than any memory");
    }
  }
  return result;
}

int checked_size(std::string_view what, Shape sizes) {
  const int64_t size = product(sizes);
  require(size <= kMaxSize, what, " is ", size, "; at most ", kMaxSize, " is supported");
  return static_cast<int>(size);
}

int64_t element_count(const Tensor& tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) count = product({count, tensor.shape[axis]});
  return count;
}

Tensor tensor_like(int dtype, Shape shape) {
  Tensor tensor{
      .data = nullptr, .dtype = dtype, .rank = static_cast<int32_t>(shape.size()), .shape = {}};
  std::copy(shape.begin(), shape.end(), tensor.shape);
  return tensor;
}

bool has_shape(const Tensor& tensor, Shape shape) {
  return std::equal(shape.begin(), shape.end(), tensor.shape, tensor.shape + tensor.rank,
                    [](int64_t wanted, int64_t size) { return wanted == kAny || wanted == size; });
}

void require_shape(std::string_view name, const Tensor& tensor, Shape shape) {
  if (has_shape(tensor, shape)) return;
  fail(PF_INVALID, name, " is ", tensor, "; its shape must be ",
       shape_text(shape.begin(), shape.end()));
}

void require_float(std::string_view name, const Tensor& tensor) {
  require(is_float(tensor.dtype), name, " is ", tensor,
          "; it must be float32, float16 or bfloat16");
}

void require_integer(std::string_view name, const Tensor& tensor) {
  require(tensor.dtype == PF_INT32 || tensor.dtype == PF_INT64, name, " is ", tensor,
          "; it must be int32 or int64");
}

TensorList::TensorList(const char* noun, const Tensor* tensors, int count)
    : noun_(noun), tensors_(tensors), used_(std::max(count, 0)) {}

const Tensor& TensorList::take(int index) {
  require(index >= 0 && index < size(), noun_, " ", index, " is named, but there are ", size());
  const Tensor& tensor = tensors_[index];
  require(tensor.dtype >= PF_FLOAT32 && tensor.dtype <= PF_UINT8 && tensor.rank >= 0 &&
              tensor.rank <= PF_MAX_RANK,
          noun_, " ", index, " has an unknown dtype or rank");
  require(std::all_of(tensor.shape, tensor.shape + tensor.rank, [](int64_t n) { return n >= 0; }),
          noun_, " ", index, " has a negative size");
  require(tensor.data || element_count(tensor) == 0, noun_, " ", index, " holds no data");
  used_[index] = true;
  return tensor;
}

void TensorList::require_all_used() const {
  const auto unused = std::find(used_.begin(), used_.end(), false);
  require(unused == used_.end(), noun_, " ", unused - used_.begin(), " is never used");
}

}  // namespace pf
