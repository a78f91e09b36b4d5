// Reads one column of a matrix, which is how a token's embedding is stored.
#pragma once

#include "core/matrix.h"
#include "cpu/half.h"

namespace pf::cpu {

inline void read_column(const Matrix& matrix, int column, float* to) {
  with_type(matrix.dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(matrix.data) + matrix.offset(0, column);
    for (int i = 0; i < matrix.in; ++i) to[i] = widen(from[i * matrix.row_stride()]);
  });
}

}  // namespace pf::cpu
