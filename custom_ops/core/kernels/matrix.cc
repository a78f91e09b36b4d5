#include "core/kernels/matrix.h"

#include "core/base/tensor.h"

namespace pf {

Matrix view_matrix(std::string_view name, const Tensor& tensor, int in, int out) {
  if (tensor.dtype == PF_UINT8) {
    require_shape(name, tensor, {ceil_div(out, kPanel), ceil_div(in, kGroup), kBlockBytes});
    return {tensor.data, tensor.dtype, in, out, true};
  }
  const bool packed = tensor.rank == 3;
  require_float(name, tensor);
  if (packed) {
    require_shape(name, tensor, {ceil_div(out, kPanel), in, kPanel});
  } else {
    require_shape(name, tensor, {in, out});
  }
  return {tensor.data, tensor.dtype, in, out, packed};
}

}  // namespace pf
