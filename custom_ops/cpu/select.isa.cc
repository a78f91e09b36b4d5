// From a row of logits to tokens: the best few, or one drawn at random.
#include <algorithm>
#include <cmath>

#include "cpu/thread_pool.h"
#include "cpu/vec.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu::PF_ISA {
namespace {

// Logits are taken in chunks that stay in the L1 cache. Few chunks hold a new entry for the list,
// and only those are looked at one by one.
constexpr int kChunk = 256;

void insert(float* values, int32_t* ids, int count, float value, int id) {
  int place = count - 1;
  for (; place > 0 && values[place - 1] < value; --place) {
    values[place] = values[place - 1];
    ids[place] = ids[place - 1];
  }
  values[place] = value;
  ids[place] = id;
}

void top_k_row(const TopK& a, int row) {
  float* values = a.values + int64_t{row} * a.count;
  int32_t* ids = a.ids + int64_t{row} * a.count;
  std::fill_n(values, a.count, -kInfinity);
  std::fill_n(ids, a.count, -1);
  float largest = -__FLT_MAX__;
  Vec total{};
  for (int first = 0; first < a.vocabulary; first += kChunk) {
    const float* x = a.logits[row] + first;
    const int count = std::min(kChunk, a.vocabulary - first);
    const float top = largest_of(x, count);
    if (a.count > 0 && top > values[a.count - 1]) {
      for (int i = 0; i < count; ++i) {
        if (x[i] > values[a.count - 1]) insert(values, ids, a.count, x[i], first + i);
      }
    }
    if (!a.log_sum_exp) continue;
    if (top > largest) {
      total *= exp(splat(largest - top));
      largest = top;
    }
    Vec part{};
    for (int i = 0; i < count; i += kLanes) {
      part += exp(load_first(x + i, count - i, -kInfinity) - largest);
    }
    total += part;
  }
  if (a.log_sum_exp) a.log_sum_exp[row] = largest + std::log(sum_of(total));
  if (a.wanted) a.picked[row] = a.logits[row][a.wanted[row]];
}

// The weights that may still be kept, in id order.
struct Candidates {
  const float* weights;
  int count;

  // The number, or the sum, of those that are at least `floor`.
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

  // Moves those that are at least `floor` into `spare`, where they may lie already.
  void narrow(float floor, float* spare) {
    int kept = 0;
    for (int i = 0; i < count; ++i) {
      spare[kept] = weights[i];
      kept += weights[i] >= floor;
    }
    *this = {spare, kept};
  }

  // The highest floor that keeps a measure of `wanted`. Floats from 0 to 1 are ordered like their
  // bits, so it is found bit by bit, without sorting. Once its exponent is known, few are left.
  float highest_floor(float wanted, bool by_mass, float* spare) {
    uint32_t floor = 0;
    for (uint32_t bit = 1u << 29; bit != 0; bit >>= 1) {
      if (measure(bit_cast<float>(floor | bit), by_mass) >= wanted) floor |= bit;
      if (bit == 1u << 23) narrow(bit_cast<float>(floor), spare);
    }
    return bit_cast<float>(floor);
  }
};

void sample_row(const Sample& a, int row, float* spare) {
  const Draw draw = a.draws[row];
  float* weights = a.logits[row];
  const int count = a.vocabulary;
  const float largest = largest_of(weights, count);
  for (int i = 0; i < count; ++i) weights[i] = (weights[i] - largest) / draw.temperature;
  a.log_sum_exp[row] = std::log(exponentiate(weights, count, 0));

  Candidates kept{weights, count};
  float floor = 0;
  if (draw.top_k > 0 && draw.top_k < count) floor = kept.highest_floor(draw.top_k, false, spare);
  if (draw.top_p < 1) {
    const float wanted = draw.top_p * kept.measure(floor, true);
    floor = std::max(floor, kept.highest_floor(wanted, true, spare));
  }
  floor = std::max(floor, __FLT_MIN__);

  double left = double{draw.uniform} * kept.measure(floor, true);
  int chosen = 0;
  for (int i = 0; i < count && left >= 0; ++i) {
    if (weights[i] < floor) continue;
    left -= weights[i];
    chosen = i;
  }
  a.ids[row] = chosen;
  a.values[row] = std::log(weights[chosen]);
}

}  // namespace

void top_k(const TopK& a, const Workspace& workspace) {
  parallel_for(workspace.threads_for(int64_t{a.rows} * a.vocabulary), a.rows,
               [&](int row, int) { top_k_row(a, row); });
}

void sample(const Sample& a, const Workspace& workspace) {
  const int threads = std::min(workspace.threads_for(int64_t{a.rows} * a.vocabulary), a.rows);
  const Rows spare{
      reinterpret_cast<float*>(workspace.scratch(sizeof(float) * threads * a.vocabulary)),
      a.vocabulary};
  parallel_for(threads, a.rows, [&](int row, int thread) { sample_row(a, row, spare[thread]); });
}

}  // namespace pf::cpu::PF_ISA
