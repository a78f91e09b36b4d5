#include "core/kernels/matrix.h"

#include <algorithm>

#include "core/base/tensor.h"

namespace pf {

const Format& implied_format(std::string_view name, const Tensor& tensor, bool byte_inputs) {
  if (tensor.dtype != PF_UINT8) require_float(name, tensor);
  const bool rounds_inputs = byte_inputs && tensor.dtype == PF_UINT8;
  return *std::find_if(std::begin(kFormats), std::end(kFormats), [&](const Format& format) {
    return format.dtype == tensor.dtype && format.rounds_inputs == rounds_inputs;
  });
}

Matrix view_matrix(std::string_view name, const Tensor& tensor, const Format& format, int in,
                   int out) {
  require(tensor.dtype == format.dtype, name, " is ", tensor, ", which cannot hold the format ",
          format.name);
  Matrix matrix{.data = tensor.data,
                .dtype = format.dtype,
                .bits = format.bits,
                .in = in,
                .out = out,
                .rounds_inputs = format.rounds_inputs};
  matrix.packed = matrix.is_quantised() || format.rounds_inputs || tensor.rank == 3;
  if (matrix.is_quantised()) {
    require_shape(name, tensor, {ceil_div(out, kPanel), matrix.groups(), matrix.block_bytes()});
  } else if (matrix.packed) {
    require_shape(name, tensor, {ceil_div(out, kPanel), in, kPanel});
  } else {
    require_shape(name, tensor, {in, out});
  }
  return matrix;
}

}  // namespace pf
