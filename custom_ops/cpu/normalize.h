// One row of the normalize kernel, which other kernels apply to their inputs.
#pragma once

#include "core/kernels/kernels.h"

namespace pf::cpu::PF_ISA {

void normalize_row(const float* x, float* y, int width, const Norm& norm, bool add = false);

}  // namespace pf::cpu::PF_ISA
