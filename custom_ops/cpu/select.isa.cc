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
}

// The number, or the sum, of the weights that are at least `floor`.
float measure(const float* weights, int count, float floor, bool by_mass) {
  Vec total{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec w = load_first(weights + i, count - i, -1);
    total += w >= floor ? (by_mass ? w : splat(1)) : splat(0);
  }
  return sum_of(total);
}

// The highest floor that keeps a measure of `wanted`. Floats from 0 to 1 are ordered like their
// bits, so it is found bit by bit, without sorting.
float highest_floor(const float* weights, int count, float wanted, bool by_mass) {
  uint32_t floor = 0;
  for (uint32_t bit = 1u << 29; bit != 0; bit >>= 1) {
    if (measure(weights, count, bit_cast<float>(floor | bit), by_mass) >= wanted) floor |= bit;
  }
  return bit_cast<float>(floor);
}

void sample_row(const Sample& a, int row) {
  float* weights = a.logits[row];
  const int count = a.vocabulary;
  const float largest = largest_of(weights, count);
  for (int i = 0; i < count; ++i) weights[i] = (weights[i] - largest) / a.temperature;
  a.log_sum_exp[row] = std::log(exponentiate(weights, count, 0));

  float floor = 0;
  if (a.top_k > 0 && a.top_k < count) floor = highest_floor(weights, count, a.top_k, false);
  if (a.top_p < 1) {
    const float wanted = a.top_p * measure(weights, count, floor, true);
    floor = std::max(floor, highest_floor(weights, count, wanted, true));
  }
  floor = std::max(floor, __FLT_MIN__);

  double left = double{a.uniform[row]} * measure(weights, count, floor, true);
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

void top_k(const TopK& a, const Workshop& shop) {
  parallel_for(shop.threads_for(int64_t{a.rows} * a.vocabulary), a.rows,
               [&](int row, int) { top_k_row(a, row); });
}

void sample(const Sample& a, const Workshop& shop) {
  parallel_for(shop.threads_for(int64_t{a.rows} * a.vocabulary), a.rows,
               [&](int row, int) { sample_row(a, row); });
}

}  // namespace pf::cpu::PF_ISA
