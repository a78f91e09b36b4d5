// From a row of logits to tokens: the best few, or one drawn at random.
#include <algorithm>
#include <cmath>

#include "core/base/sort_key.h"
#include "cpu/thread_pool.h"
#include "cpu/vec.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu::PF_ISA {
namespace {

// Logits are read in chunks that stay in the L1 cache. A chunk's logits are looked at one by one
// only if its largest would enter the list, which is rare.
constexpr int kChunk = 256;

// The best tokens of a row so far, as a heap of their sort keys with the worst first.
struct BestTokens {
  uint64_t* keys;
  int capacity;
  float threshold;  // A later token enters only if its logit is above this.
  int size = 0;

  void add(const float* logits, int id) {
    if (size == capacity) std::pop_heap(keys, keys + size--, std::greater());
    keys[size++] = sort_key(logits[id], id);
    std::push_heap(keys, keys + size, std::greater());
    if (size == capacity) threshold = logits[index_of(keys[0])];
  }

  void write(const float* logits, int32_t* ids, float* values) {
    std::sort_heap(keys, keys + size, std::greater());
    std::transform(keys, keys + size, ids, index_of);
    std::transform(ids, ids + size, values, [&](int id) { return logits[id]; });
    std::fill(ids + size, ids + capacity, -1);
    std::fill(values + size, values + capacity, -kInfinity);
  }
};

void top_k_row(const TopK& a, int row, uint64_t* keys) {
  const float* logits = a.logits[row];
  const float threshold = a.floors ? std::nextafter(a.floors[row], -kInfinity) : -kInfinity;
  BestTokens best{.keys = keys, .capacity = a.count, .threshold = threshold};
  float largest = -__FLT_MAX__;
  Vec total{};
  for (int first = 0; first < a.vocabulary; first += kChunk) {
    const float* x = logits + first;
    const int count = std::min(kChunk, a.vocabulary - first);
    const float top = largest_of(x, count);
    if (a.count > 0 && top > best.threshold) {
      for (int i = 0; i < count; ++i) {
        if (x[i] > best.threshold) best.add(logits, first + i);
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
  best.write(logits, a.ids + int64_t{row} * a.count, a.values + int64_t{row} * a.count);
  if (a.log_sum_exp) a.log_sum_exp[row] = largest + std::log(sum_of(total));
  if (a.wanted) a.picked[row] = logits[a.wanted[row]];
}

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

void top_k(const TopK& a, const Workspace& workspace) {
  const int threads = std::min(workspace.threads_for(int64_t{a.rows} * a.vocabulary), a.rows);
  const int64_t stride = round_up(a.count, 8);  // Threads share no cache line.
  auto* keys = reinterpret_cast<uint64_t*>(workspace.scratch(sizeof(uint64_t) * threads * stride));
  parallel_for(threads, a.rows,
               [&](int row, int thread) { top_k_row(a, row, keys + thread * stride); });
}

void sample(const Sample& a, const Workspace& workspace) {
  const int threads = std::min(workspace.threads_for(int64_t{a.rows} * a.vocabulary), a.rows);
  const Rows buffer{
      reinterpret_cast<float*>(workspace.scratch(sizeof(float) * threads * a.vocabulary)),
      a.vocabulary};
  parallel_for(threads, a.rows, [&](int row, int thread) { sample_row(a, row, buffer[thread]); });
}

}  // namespace pf::cpu::PF_ISA
