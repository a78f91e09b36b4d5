// Reads one column of a matrix, which is how a token's embedding is stored.
#pragma once

#include "core/kernels/matrix.h"
#include "cpu/half.h"

namespace pf::cpu {

inline void read_column(const Matrix& matrix, int column, float* to) {
  if (matrix.is_int8()) {
    for (int first = 0; first < matrix.in; first += kGroup) {
      const int8_t* values = matrix.value_at(first, column);
      const float scale = widen(BFloat{*matrix.scale_at(first, column)});
      for (int i = 0; i < kGroup && first + i < matrix.in; ++i) {
        to[first + i] = values[i / 2 * 2 * kPanel + i % 2] * scale;
      }
    }
    return;
  }
  with_type(matrix.dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(matrix.data) + matrix.offset(0, column);
    for (int i = 0; i < matrix.in; ++i) to[i] = widen(from[i * matrix.row_stride()]);
  });
}

}  // namespace pf::cpu
