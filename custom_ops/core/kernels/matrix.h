// The formats and layouts of a weight matrix.
#pragma once

#include <string_view>

#include "core/base/basics.h"

namespace pf {

// Columns per panel: four AVX-512 registers, and whole cache lines in every dtype.
constexpr int kPanel = 64;

// A quantised panel has one block for each group of kGroup input rows. A block holds the values,
// then a bfloat16 scale per column. 8-bit values are [kGroup / 2, kPanel, 2]: rows are paired.
// 4-bit codes are bytes [kGroup / 8, kPanel, 4]: four rows in the low halves, four in the high
// ones.
constexpr int kGroup = 64;
constexpr int kBlockValues = kGroup * kPanel;

PF_SHARED constexpr int block_bytes(int bits) { return kBlockValues / 8 * bits + 2 * kPanel; }

// The values of the 4-bit codes. They lie closer together near zero, as weights do.
inline constexpr int8_t kLevels[] = {-55, -41, -31, -23, -16, -10, -5, 0,
                                     5,   10,  16,  22,  30,  39,  52, 72};

// The same as the bytes of two integers, since a GPU cannot index an array in registers.
constexpr uint64_t eight_levels(int first) {
  uint64_t bytes = 0;
  for (int i = 0; i < 8; ++i) bytes |= uint64_t{uint8_t(kLevels[first + i])} << 8 * i;
  return bytes;
}
constexpr uint64_t kLowLevels = eight_levels(0), kHighLevels = eight_levels(8);

PF_SHARED int level_of(int code) {
  return static_cast<int8_t>((code < 8 ? kLowLevels : kHighLevels) >> code % 8 * 8);
}

// How a matrix is stored and multiplied. A format whose dtype is uint8 is quantised.
struct Format {
  std::string_view name;
  int dtype;
  int bits;            // for each weight, without the scales
  bool rounds_inputs;  // A CPU may round the inputs: to bfloat16 or, if quantised, to 8 bits.
};

// weights/_formats.py has the same rows. A matrix that names no format has its dtype's first.
inline constexpr Format kFormats[] = {
    {"float32", PF_FLOAT32, 32, false},   {"float16", PF_FLOAT16, 16, false},
    {"bfloat16", PF_BFLOAT16, 16, false}, {"bfloat16_dynamic", PF_BFLOAT16, 16, true},
    {"int8", PF_UINT8, 8, false},         {"int8_dynamic", PF_UINT8, 8, true},
    {"int4", PF_UINT8, 4, true},
};

// Weights [in, out], in panels of columns. A packed tensor [ceil(out / 64), in, 64] and a plain one
// [in, out] differ only in their strides; only the packed one may be read past column `out`.
struct Matrix {
  const void* data = nullptr;
  int dtype = PF_FLOAT32, bits = 32;  // These and `rounds_inputs` are its Format's.
  int in = 0, out = 0;
  bool packed = false;
  bool rounds_inputs = false;  // If so, it is packed.

  // These address a float matrix, in elements.
  PF_SHARED int64_t row_stride() const { return packed ? kPanel : out; }
  PF_SHARED int64_t panel_stride() const { return packed ? int64_t{in} * kPanel : kPanel; }
  PF_SHARED int64_t offset(int row, int column) const {
    return column / kPanel * panel_stride() + row * row_stride() + column % kPanel;
  }

  // These address a quantised matrix, which is always packed. An element is its value times its
  // scale.
  PF_SHARED bool is_quantised() const { return dtype == PF_UINT8; }
  PF_SHARED int groups() const { return ceil_div(in, kGroup); }
  PF_SHARED int block_bytes() const { return pf::block_bytes(bits); }
  PF_SHARED const int8_t* block(int panel, int group) const {
    return static_cast<const int8_t*>(data) + (int64_t{panel} * groups() + group) * block_bytes();
  }
  // The byte that holds an element's value or code.
  PF_SHARED const int8_t* value_at(int row, int column) const {
    const int r = row % kGroup, c = column % kPanel;
    return block(column / kPanel, row / kGroup) +
           (bits == 8 ? (r / 2 * kPanel + c) * 2 + r % 2 : (r / 8 * kPanel + c) * 4 + r % 4);
  }
  PF_SHARED int value(int row, int column) const {
    const int byte = *value_at(row, column);
    return bits == 8 ? byte : level_of(byte >> (row & 4) & 15);
  }
  PF_SHARED const uint16_t* scale_at(int row, int column) const {
    const int8_t* scales = block(column / kPanel, row / kGroup) + kBlockValues / 8 * bits;
    return reinterpret_cast<const uint16_t*>(scales) + column % kPanel;
  }

  // Views `count` columns of a packed matrix, starting at the panel `first_panel`.
  PF_SHARED Matrix columns(int first_panel, int count) const {
    Matrix part = *this;
    const int64_t panel_bytes =
        is_quantised() ? int64_t{groups()} * block_bytes() : panel_stride() * (bits / 8);
    part.data = static_cast<const char*>(data) + first_panel * panel_bytes;
    part.out = count;
    return part;
  }
};

// The format of a matrix that names none. `byte_inputs` is the description's flag.
const Format& implied_format(std::string_view name, const pf_tensor& tensor, bool byte_inputs);

// Tells the layout from the tensor's rank, and checks its dtype and its shape.
Matrix view_matrix(std::string_view name, const pf_tensor& tensor, const Format& format, int in,
                   int out);

}  // namespace pf
