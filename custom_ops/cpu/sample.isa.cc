// Draws a token from each row of logits.
#include <algorithm>
#include <cmath>

#include "cpu/thread_pool.h"
#include "cpu/vec.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu::PF_ISA {
namespace {

// The unnormalised probabilities of the tokens that sampling may still keep, in id order.
struct Weights {
  const float* weights;
  int count;

  // The number, or the sum, of the weights that are at least `floor`.
  float measure(float floor, bool by_mass) const {
    constexpr int kChains = 4;
    Vec total[kChains] = {};
    const auto add = [&](Vec& to, Vec w) {
      to += w >= floor ? (by_mass ? w : splat(1)) : splat(0);
    };
    int i = 0;
    for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
      PF_UNROLL
      for (int c = 0; c < kChains; ++c) add(total[c], load(weights + i + c * kLanes));
    }
    for (; i < count; i += kLanes) add(total[0], load_first(weights + i, count - i, -1));
    return sum_of(total[0] + total[1] + total[2] + total[3]);
  }

  // Keeps only the weights that are at least `floor`, in `buffer`, which may hold them already.
  void narrow(float floor, float* buffer) {
    int kept = 0;
    for (int i = 0; i < count; ++i) {
      buffer[kept] = weights[i];
      kept += weights[i] >= floor;
    }
    *this = {buffer, kept};
  }

  // The highest floor for which `measure` is at least `wanted`. Floats from 0 to 1 are ordered like
  // their bits, so the floor is found bit by bit, without sorting. Once its exponent is known, the
  // many weights below that are dropped.
  float highest_floor(float wanted, bool by_mass, float* buffer) {
    uint32_t floor = 0;
    for (uint32_t bit = 1u << 29; bit != 0; bit >>= 1) {
      if (measure(bit_cast<float>(floor | bit), by_mass) >= wanted) floor |= bit;
      if (bit == 1u << 23) narrow(bit_cast<float>(floor), buffer);
    }
    return bit_cast<float>(floor);
  }
};

void sample_row(const Sample& a, int row, float* buffer) {
  const Draw draw = a.draws[row];
  float* weights = a.logits[row];
  const int count = a.vocabulary;
  const float largest = largest_of(weights, count);
  if (a.untempered) std::copy_n(weights, count, buffer);
  for (int i = 0; i < count; ++i) weights[i] = (weights[i] - largest) / draw.temperature;
  const float total = exponentiate(weights, count, 0);
  a.log_sum_exp[row] = std::log(a.untempered ? exponentiate(buffer, count, largest) : total);

  Weights kept{weights, count};
  float floor = 0;
  if (draw.top_k > 0 && draw.top_k < count) floor = kept.highest_floor(draw.top_k, false, buffer);
  if (draw.top_p < 1) {
    const float wanted = draw.top_p * kept.measure(floor, true);
    floor = std::max(floor, kept.highest_floor(wanted, true, buffer));
  }
  floor = std::max({floor, draw.min_p, __FLT_MIN__});  // The likeliest token weighs 1.

  double left = double{draw.uniform} * kept.measure(floor, true);
  int chosen = 0;
  for (int i = 0; i < count && left >= 0; ++i) {
    if (weights[i] < floor) continue;
    left -= weights[i];
    chosen = i;
  }
  a.ids[row] = chosen;
  a.values[row] = std::log(weights[chosen]) * (a.untempered ? draw.temperature : 1);
}

}  // namespace

void sample(const Sample& a, const Workspace& workspace) {
  const int threads = std::min(workspace.threads_for(int64_t{a.rows} * a.vocabulary), a.rows);
  const Rows buffer{
      reinterpret_cast<float*>(workspace.scratch(sizeof(float) * threads * a.vocabulary)),
      a.vocabulary};
  parallel_for(threads, a.rows, [&](int row, int thread) { sample_row(a, row, buffer[thread]); });
}

}  // namespace pf::cpu::PF_ISA
