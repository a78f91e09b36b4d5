// The normalize and rotate kernels, which work on one row at a time.
#include "cpu/normalize.h"

#include <algorithm>
#include <cmath>

#include "cpu/thread_pool.h"
#include "cpu/vec.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu::PF_ISA {

namespace {

// Calls body(first, count) for each vector of a row. The whole ones get a constant count, so their
// loop has no call to memcpy, which would keep the sums out of registers.
template <class Body>
__attribute__((always_inline)) inline void for_each_vector(int width, Body body) {
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) body(i, kLanes);
  if (i < width) body(i, width - i);
}

}  // namespace

void normalize_row(const float* x, float* y, int width, const Norm& norm, bool add) {
  if (norm.kind == NormKind::kNone) {
    if (!add) std::memmove(y, x, width * sizeof(float));
    for (int i = 0; add && i < width; ++i) y[i] += x[i];
    return;
  }
  float mean = 0;
  if (norm.kind == NormKind::kLayer) {
    Vec total{};
    for_each_vector(width, [&](int i, int count) { total += load_first(x + i, count); });
    mean = sum_of(total) / width;
  }
  Vec squares{};
  for_each_vector(width, [&](int i, int count) {
    const Vec centred = load_first(x + i, count, mean) - mean;
    squares = multiply_add(centred, centred, squares);
  });
  const float scale = 1 / std::sqrt(sum_of(squares) / width + norm.epsilon);
  const float *gain = norm.gain, *bias = norm.bias;
  const auto write = [&](int i, int count) __attribute__((always_inline)) {
    Vec v = (load_first(x + i, count) - mean) * scale;
    if (gain) v *= load_first(gain + i, count);
    if (bias) v += load_first(bias + i, count);
    if (add) v += load_first(y + i, count);
    store_first(y + i, v, count);
  };
  for_each_vector(width, write);
}

namespace {

// The results are within 2e-7 for angles up to 2^28, since whole quarter turns are taken off in
// double precision.
void sine_and_cosine(Vec angle, Vec& sine, Vec& cosine) {
  float angles[kLanes], rests[kLanes];
  uint32_t turns[kLanes];
  store(angles, angle);
  for (int i = 0; i < kLanes; ++i) {
    // Adding 1.5 * 2^52 rounds to an integer and leaves that integer in the low bits.
    const double shifted = angles[i] * M_2_PI + 0x1.8p52;
    rests[i] = angles[i] - (shifted - 0x1.8p52) * M_PI_2;
    turns[i] = bit_cast<uint64_t>(shifted);
  }
  const Vec x = load(rests), square = x * x;
  const auto series = [&](std::initializer_list<float> terms) {
    Vec sum{};
    for (float term : terms) sum = multiply_add(sum, square, splat(term));
    return sum * square;
  };
  const Vec s = multiply_add(series({1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6}), x, x);
  const Vec c = 1 + series({-1.0f / 3628800, 1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f});
  const Bits quarter = bit_cast<Bits>(turns);
  sine = Vec(Bits((quarter & 1) != 0 ? c : s) ^ (quarter & 2) << 30);
  cosine = Vec(Bits((quarter & 1) != 0 ? s : c) ^ ((quarter + 1) & 2) << 30);
}

void rotate_row(const Rotate& a, int row) {
  const int heads = a.query_heads + a.key_heads, half = a.head_size / 2;
  for (int h = 0; h < heads; ++h) {
    float* head = a.x[row] + h * a.head_size;
    const Norm& norm = h < a.query_heads ? a.query_norm : a.key_norm;
    if (norm.kind != NormKind::kNone) normalize_row(head, head, a.head_size, norm);
  }
  for (int j = 0; a.frequencies && j < half; j += kLanes) {
    Vec position = splat(a.position[row]);
    for (int lane = 0; a.height_from < half && lane < std::min(kLanes, half - j); ++lane) {
      position[lane] = a.position_of(row, j + lane);
    }
    Vec sine, cosine;
    sine_and_cosine(position * load_first(a.frequencies + j, half - j), sine, cosine);
    sine *= a.scale, cosine *= a.scale;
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
