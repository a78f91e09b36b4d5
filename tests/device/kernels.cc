// The kernels that Paddle needs of a device. It runs its other ops on the CPU, with copies.
//
// Like a GPU's, they run in stream order, and reach only their own device's memory.
#include <functional>
#include <tuple>
#include <vector>

#include "../cuda/emulator.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/kernel_registry.h"
#include "paddle/phi/core/tensor_utils.h"
#include "paddle/phi/core/visit_type.h"

namespace {

using Sizes = std::vector<int64_t>;

// A tensor's elements, broadcast to a shape.
template <class T>
class View {
 public:
  View(const phi::DenseTensor& tensor, const phi::DDim& shape)
      : first_(tensor.numel() > 0 ? const_cast<T*>(tensor.data<T>()) : nullptr),
        shape_(common::vectorize(shape)),
        strides_(shape.size()) {
    for (int own = tensor.dims().size(), axis = shape.size(); own-- > 0 && axis-- > 0;) {
      strides_[axis] = tensor.dims()[own] == 1 ? 0 : tensor.strides()[own];
    }
  }

  T& operator[](int64_t index) const {
    T* at = first_;
    for (size_t axis = shape_.size(); axis-- > 0; index /= shape_[axis]) {
      at += index % shape_[axis] * strides_[axis];
    }
    if (!emulation::allocation_of(at, sizeof(T))) emulation::fault("Paddle's op is out of bounds");
    return *at;
  }

 private:
  T* first_;
  Sizes shape_, strides_;
};

// Sets each element of `output` to `function` of the inputs' elements, which have the type T.
template <class To, class T, class Function, class... Inputs>
void elementwise(const phi::CustomContext& context, phi::DenseTensor* output, Function function,
                 const Inputs&... inputs) {
  const auto from = std::make_tuple(View<T>(inputs, output->dims())...);
  if (!output->has_allocation() || output->meta().is_contiguous()) context.Alloc<To>(output);
  const View<To> to(*output, output->dims());
  emulation::enqueue_launch(static_cast<cudaStream_t>(context.stream()), [=, n = output->numel()] {
    for (int64_t i = 0; i < n; ++i) {
      to[i] = std::apply([&](const auto&... view) { return static_cast<To>(function(view[i]...)); },
                         from);
    }
  });
}

constexpr auto kSame = [](auto value) { return value; };

template <class T, class Context>
void contiguous(const Context& context, const phi::DenseTensor& input, phi::DenseTensor* output) {
  const phi::DenseTensorMeta meta(input.dtype(), input.dims(), input.layout());
  output->set_meta(meta);
  elementwise<T, T>(context, output, kSame, input);
}

template <class T, class Context>
void strided_copy(const Context& context, const phi::DenseTensor& input, const Sizes& shape,
                  const Sizes& strides, int64_t offset, phi::DenseTensor* output) {
  phi::DenseTensorMeta meta = input.meta();
  meta.dims = common::make_ddim(shape);
  meta.strides = common::make_ddim(strides);
  meta.offset = offset;
  output->set_meta(meta);
  elementwise<T, T>(context, output, kSame, input);
}

template <class T, class Context>
void cast(const Context& context, const phi::DenseTensor& input, phi::DataType dtype,
          phi::DenseTensor* output) {
  const phi::DenseTensor kept = input;  // The output may be the same tensor.
  *output = phi::DenseTensor();
  output->Resize(kept.dims());
  PD_VISIT_ALL_TYPES(dtype, "cast", [&] { elementwise<data_t, T>(context, output, kSame, kept); });
}

// Autograd sums gradients with whichever kernel of this name it finds, wherever they are.
template <class T, class Context>
void add(const Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y,
         phi::DenseTensor* output) {
  elementwise<T, T>(context, output, std::plus(), x, y);
}

template <class T, class Context>
void fill(const Context& context, const phi::DenseTensor&, const phi::Scalar& value,
          phi::DenseTensor* output) {
  elementwise<T, T>(context, output, [filler = value.to<T>()] { return filler; });
}

// The CPU's kernel would leave an empty result on the CPU.
template <class T, class Context>
void full(const Context& context, const phi::IntArray& shape, const phi::Scalar& value,
          phi::DataType, phi::DenseTensor* output) {
  output->Resize(common::make_ddim(shape.GetData()));
  fill<T>(context, *output, value, output);
}

template <class T, class Context>
void full_with_tensor(const Context& context, const phi::DenseTensor& value,
                      const phi::IntArray& shape, phi::DataType dtype, phi::DenseTensor* output) {
  full<T>(context, shape, phi::Scalar(value), dtype, output);
}

// In a graph, Paddle hands the CPU's kernel of this name a device's tensor as it is.
template <class T, class Context>
void assign_raw(const Context& context, const paddle::optional<phi::DenseTensor>& input,
                phi::DenseTensor* output) {
  if (input && input->has_allocation()) phi::Copy(context, *input, input->place(), false, output);
}

}  // namespace

#define PF_KERNEL(name)                                                                           \
  PD_REGISTER_PLUGIN_KERNEL(name, emulated, ALL_LAYOUT, name, bool, uint8_t, int, int64_t, float, \
                            double, phi::float16, phi::bfloat16)

PF_KERNEL(contiguous) {}
PF_KERNEL(strided_copy) {}
PF_KERNEL(assign_raw) {}
PF_KERNEL(fill) {}
PF_KERNEL(add) {}
PF_KERNEL(full) {}
PF_KERNEL(full_with_tensor) { kernel->InputAt(0).SetBackend(phi::Backend::CPU); }
PF_KERNEL(cast) { kernel->OutputAt(0).SetDataType(phi::DataType::UNDEFINED); }
