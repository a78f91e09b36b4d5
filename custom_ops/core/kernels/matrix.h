// The layouts of a weight matrix.
#pragma once

#include <string_view>

#include "core/base/basics.h"

namespace pf {

// Columns per panel: four AVX-512 registers, and whole cache lines in every dtype.
constexpr int kPanel = 64;

// An 8-bit panel has one block for each quantisation group of kGroup input rows. A block holds int8
// values [kGroup / 2, kPanel, 2], with neighbouring rows paired, then a bfloat16 scale per column.
constexpr int kGroup = 64;
constexpr int kBlockValues = kGroup * kPanel, kBlockBytes = kBlockValues + 2 * kPanel;

// Weights [in, out], in panels of columns. A packed tensor [ceil(out / 64), in, 64] and a plain one
// [in, out] differ only in their strides; only the packed one may be read past column `out`.
struct Matrix {
  const void* data = nullptr;
  int dtype = PF_FLOAT32;
  int in = 0, out = 0;
  bool packed = false;
  bool byte_inputs = false;  // An 8-bit matrix's inputs may be rounded to 8 bits too.

  // These address a float matrix, in elements.
  PF_SHARED int64_t row_stride() const { return packed ? kPanel : out; }
  PF_SHARED int64_t panel_stride() const { return packed ? int64_t{in} * kPanel : kPanel; }
  PF_SHARED int64_t offset(int row, int column) const {
    return column / kPanel * panel_stride() + row * row_stride() + column % kPanel;
  }

  // These address an 8-bit matrix, which is always packed. An element is its value times its scale.
  PF_SHARED bool is_int8() const { return dtype == PF_UINT8; }
  PF_SHARED int groups() const { return ceil_div(in, kGroup); }
  PF_SHARED const int8_t* block(int panel, int group) const {
    return static_cast<const int8_t*>(data) + (int64_t{panel} * groups() + group) * kBlockBytes;
  }
  PF_SHARED const int8_t* value_at(int row, int column) const {
    return block(column / kPanel, row / kGroup) + row % kGroup / 2 * 2 * kPanel +
           column % kPanel * 2 + row % 2;
  }
  PF_SHARED const uint16_t* scale_at(int row, int column) const {
    const int8_t* scales = block(column / kPanel, row / kGroup) + kBlockValues;
    return reinterpret_cast<const uint16_t*>(scales) + column % kPanel;
  }

  // Views `count` columns of a packed matrix, starting at the panel `first_panel`.
  PF_SHARED Matrix columns(int first_panel, int count) const {
    Matrix part = *this;
    const int64_t panel_bytes = is_int8() ? int64_t{groups()} * kBlockBytes
                                          : panel_stride() * (dtype == PF_FLOAT32 ? 4 : 2);
    part.data = static_cast<const char*>(data) + first_panel * panel_bytes;
    part.out = count;
    return part;
  }
};

// Tells the layout from the tensor's dtype and rank, and checks its shape against `in` and `out`.
Matrix view_matrix(std::string_view name, const pf_tensor& tensor, int in, int out);

}  // namespace pf
