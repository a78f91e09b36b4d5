// The normalize and rotate kernels, which work on one row at a time.
#include "cpu/normalize.h"

#include <cmath>

#include "cpu/thread_pool.h"
#include "cpu/vec.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu::PF_ISA {

void normalize_row(const float* x, float* y, int width, const Norm& norm, bool add) {
  if (norm.kind == NormKind::kNone) {
    if (!add) std::memmove(y, x, width * sizeof(float));
    for (int i = 0; add && i < width; ++i) y[i] += x[i];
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
    if (add) v += load_first(y + i, width - i);
    store_first(y + i, v, width - i);
  }
}

namespace {

void rotate_row(const Rotate& a, int row) {
  const int heads = a.query_heads + a.key_heads, half = a.head_size / 2;
  for (int h = 0; h < heads; ++h) {
    float* head = a.x[row] + h * a.head_size;
    const Norm& norm = h < a.query_heads ? a.query_norm : a.key_norm;
    if (norm.kind != NormKind::kNone) normalize_row(head, head, a.head_size, norm);
  }
  for (int j = 0; a.frequencies && j < half; j += kLanes) {
    Vec sine{}, cosine{};
    for (int lane = 0; lane < kLanes && j + lane < half; ++lane) {
      const float angle = a.position_of(row, j + lane) * a.frequencies[j + lane];
      sine[lane] = std::sin(angle) * a.scale;
      cosine[lane] = std::cos(angle) * a.scale;
    }
    for (int h = 0; h < heads; ++h) {
      float* pair = a.x[row] + h * a.head_size + j;
      const Vec low = load_first(pair, half - j), high = load_first(pair + half, half - j);
      store_first(pair, low * cosine - high * sine, half - j);
      store_first(pair + half, high * cosine + low * sine, half - j);
    }
  }
}

}  // namespace

void normalize(const Normalize& a, const Workspace& workspace) {
  parallel_for(workspace.threads_for(int64_t{a.rows} * a.width), a.rows,
               [&](int row, int) { normalize_row(a.x[row], a.y[row], a.width, a.norm, a.add); });
}

void rotate(const Rotate& a, const Workspace& workspace) {
  const int64_t work = int64_t{a.rows} * (a.query_heads + a.key_heads) * a.head_size;
  parallel_for(workspace.threads_for(work), a.rows, [&](int row, int) { rotate_row(a, row); });
}

}  // namespace pf::cpu::PF_ISA
