#include "core/kernels/matrix.h"

#include "core/base/tensor.h"

namespace pf {

Matrix view_matrix(std::string_view name, const Tensor& tensor, int in, int out) {
  const bool int8 = tensor.dtype == PF_UINT8, packed = int8 || tensor.rank == 3;
  if (!int8) require_float(name, tensor);
  if (int8) {
    require_shape(name, tensor, {ceil_div(out, kPanel), ceil_div(in, kGroup), kBlockBytes});
  } else if (packed) {
    require_shape(name, tensor, {ceil_div(out, kPanel), in, kPanel});
  } else {
    require_shape(name, tensor, {in, out});
  }
  return {.data = tensor.data, .dtype = tensor.dtype, .in = in, .out = out, .packed = packed};
}

}  // namespace pf
