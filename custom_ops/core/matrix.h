// The layouts of a weight matrix.
#pragma once

#include <string_view>

#include "core/basics.h"

namespace pf {

// Columns per panel: four AVX-512 registers, and whole cache lines in every dtype.
constexpr int kPanel = 64;

// Weights [in, out], in panels of columns. A packed tensor [ceil(out / 64), in, 64] and a plain one
// [in, out] differ only in their strides; only the packed one may be read past column `out`.
struct Matrix {
  const void* data = nullptr;
  int dtype = PF_FLOAT32;
  int in = 0, out = 0;
  bool packed = false;

  PF_SHARED int64_t row_stride() const { return packed ? kPanel : out; }
  PF_SHARED int64_t panel_stride() const { return packed ? int64_t{in} * kPanel : kPanel; }
  PF_SHARED int64_t offset(int row, int column) const {
    return column / kPanel * panel_stride() + row * row_stride() + column % kPanel;
  }

  // `count` columns of a packed matrix, from the start of a panel on.
  PF_SHARED Matrix columns(int first_panel, int count) const {
    Matrix part = *this;
    part.data = static_cast<const char*>(data) +
                first_panel * panel_stride() * (dtype == PF_FLOAT32 ? 4 : 2);
    part.out = count;
    return part;
  }
};

// The tensor's layout, checked against the sizes.
Matrix view_matrix(std::string_view name, const pf_tensor& tensor, int in, int out);

}  // namespace pf
