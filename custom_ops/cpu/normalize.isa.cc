#include <cmath>

#include "cpu/thread_pool.h"
#include "cpu/vec.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu::PF_ISA {
namespace {

void normalize_row(const float* x, float* y, int width, const Norm& norm) {
  if (norm.kind == NormKind::kNone) {
    std::memmove(y, x, width * sizeof(float));
    return;
  }
  float mean = 0;
  if (norm.kind == NormKind::kLayer) {
    Vec total{};
    for (int i = 0; i < width; i += kLanes) total += load_first(x + i, width - i);
    mean = sum_of(total) / width;
  }
  Vec squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Vec centred = load_first(x + i, width - i, mean) - mean;
    squares = multiply_add(centred, centred, squares);
  }
  const float scale = 1 / std::sqrt(sum_of(squares) / width + norm.epsilon);
  for (int i = 0; i < width; i += kLanes) {
    Vec v = (load_first(x + i, width - i) - mean) * scale;
    if (norm.gain) v *= load_first(norm.gain + i, width - i);
    if (norm.bias) v += load_first(norm.bias + i, width - i);
    store_first(y + i, v, width - i);
  }
}

}  // namespace

void normalize(const Normalize& a, const Workshop& shop) {
  parallel_for(shop.threads_for(int64_t{a.rows} * a.width), a.rows,
               [&](int row, int) { normalize_row(a.x[row], a.y[row], a.width, a.norm); });
}

}  // namespace pf::cpu::PF_ISA
