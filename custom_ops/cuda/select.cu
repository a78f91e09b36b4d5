// From a row of logits to tokens: the best few, or one drawn at random. One block takes a row.
#include "core/base/sort_key.h"
#include "cuda/launcher.h"
#include "cuda/softmax.cuh"

namespace pf::cuda {
namespace {

// A token's sort key, or 0 if the token is not to be listed.
PF_DEVICE uint64_t key_of(float logit, int id, float floor) {
  return logit > -kInfinity && logit >= floor ? sort_key(logit, id) : 0;
}

struct TopKShared {
  uint64_t best[kMaxThreads];  // The key of each thread's best token that is not yet listed.
  float reduce[kWarp];
};

// One warp lists the best token of all, `count` times. After each, it rescans only the few tokens
// of the thread that the listed one came from.
PF_DEVICE void list_best(const TopK& a, const float* logits, float floor, TopKShared& shared) {
  int32_t* ids = a.ids + int64_t{blockIdx.x} * a.count;
  float* values = a.values + int64_t{blockIdx.x} * a.count;
  const int lane = lane_index(), threads = thread_count();
  uint64_t column_best = 0;  // The best key of the threads lane, lane + 32, and so on.
  for (int t = lane; t < threads; t += kWarp) column_best = Max()(column_best, shared.best[t]);
  __syncwarp();

  for (int rank = 0; rank < a.count; ++rank) {
    const uint64_t winner = warp_reduce(column_best, Max());
    if (winner == 0) {
      for (int i = rank + lane; i < a.count; i += kWarp) ids[i] = -1, values[i] = -kInfinity;
      return;
    }
    const int id = index_of(winner);
    if (lane == 0) ids[rank] = id, values[rank] = logits[id];
    if (rank + 1 == a.count) return;
    const int owner = id % threads, column = owner % kWarp;
    uint64_t next = 0;
    for (int i = owner + lane * threads; i < a.vocabulary; i += kWarp * threads) {
      if (const uint64_t key = key_of(logits[i], i, floor); key < winner) next = Max()(next, key);
    }
    next = warp_reduce(next, Max());
    const int peer = column + lane * kWarp;
    if (peer == owner) shared.best[owner] = next;
    const uint64_t best = warp_reduce(peer < threads ? shared.best[peer] : 0, Max());
    if (lane == column) column_best = best;
  }
}

__global__ void __launch_bounds__(kMaxThreads) top_k_rows(const TopK a) {
  constexpr int kAtOnce = 16;  // Loads in flight per thread.
  begin_kernel();
  TopKShared& shared = *shared_memory<TopKShared>();
  const float* logits = a.logits[blockIdx.x];
  RunningSoftmax softmax;
  float best = -kInfinity;
  int best_id = 0;
  for (int first = thread_index(); first < a.vocabulary; first += kAtOnce * thread_count()) {
    float x[kAtOnce];
#pragma unroll
    for (int u = 0; u < kAtOnce; ++u) {
      const int i = first + u * thread_count();
      x[u] = i < a.vocabulary ? logits[i] : -kInfinity;
    }
#pragma unroll
    for (int u = 0; u < kAtOnce; ++u) {
      if (x[u] > best) best_id = first + u * thread_count();
      best = fmaxf(best, x[u]);
    }
    softmax.raise(best);
#pragma unroll
    for (int u = 0; u < kAtOnce; ++u) softmax.total += softmax.weight(x[u]);
  }
  const float floor = a.floors ? a.floors[blockIdx.x] : -kInfinity;
  shared.best[thread_index()] = key_of(best, best_id, floor);
  softmax.raise(block_reduce(softmax.largest, shared.reduce, Max()));
  const float total = block_reduce(softmax.total, shared.reduce, Sum());
  if (thread_index() == 0 && a.log_sum_exp) {
    a.log_sum_exp[blockIdx.x] = softmax.largest + logf(total);
  }
  if (thread_index() == 0 && a.wanted) a.picked[blockIdx.x] = logits[a.wanted[blockIdx.x]];
  if (warp_index() == 0) list_best(a, logits, floor, shared);
}

// The number, or the sum, of the weights that are at least `floor`.
PF_DEVICE float measure(const float* weights, int count, float floor, bool by_mass) {
  float total = 0;
#pragma unroll 8
  for (int i = thread_index(); i < count; i += thread_count()) {
    const float weight = weights[i];
    if (weight >= floor) total += by_mass ? weight : 1;
  }
  return block_reduce(total, shared_memory<float>(), Sum());
}

// The highest floor for which `measure` is at least `wanted`. Floats from 0 to 1 are ordered like
// their bits, so the floor is found bit by bit, without sorting.
PF_DEVICE float highest_floor(const float* weights, int count, float wanted, bool by_mass) {
  uint32_t floor = 0;
  for (uint32_t bit = 1u << 29; bit != 0; bit >>= 1) {
    if (measure(weights, count, __uint_as_float(floor | bit), by_mass) >= wanted) floor |= bit;
  }
  return __uint_as_float(floor);
}

// Subtracts the weights that reach `floor` from `left`, in order, and returns the index at which
// `left` turns negative, or else the last such index. `left` keeps its value from before that one.
PF_DEVICE int find_drawn(const float* weights, int first, int last, float floor, float& left) {
  int chosen = first;
  float before = left;
  for (int i = first; i < last && left >= 0; ++i) {
    if (!(weights[i] >= floor)) continue;
    chosen = i;
    before = left;
    left -= weights[i];
  }
  left = before;
  return chosen;
}

// The bounds ask for one block on a multiprocessor. To fit two, the compiler would spill registers.
__global__ void __launch_bounds__(kMaxThreads, 1) sample_rows(const Sample a) {
  begin_kernel();
  float* shared = shared_memory<float>();
  float* weights = a.logits[blockIdx.x];
  const Draw draw = a.draws[blockIdx.x];
  const int count = a.vocabulary;
  float largest = -kInfinity, total = 0;
  for (int i = thread_index(); i < count; i += thread_count()) largest = fmaxf(largest, weights[i]);
  largest = block_reduce(largest, shared, Max());
  for (int i = thread_index(); i < count; i += thread_count()) {
    const float logit = weights[i] - largest;
    weights[i] = expf(logit / draw.temperature);
    total += a.untempered ? expf(logit) : weights[i];
  }
  total = block_reduce(total, shared, Sum());

  float floor = 0;
  if (draw.top_k > 0 && draw.top_k < count)
    floor = highest_floor(weights, count, draw.top_k, false);
  if (draw.top_p < 1) {
    const float wanted = draw.top_p * measure(weights, count, floor, true);
    floor = fmaxf(floor, highest_floor(weights, count, wanted, true));
  }
  floor = fmaxf(fmaxf(floor, draw.min_p), FLT_MIN);  // The likeliest token weighs 1.

  // Each thread sums a range of ids. Thread 0 then draws a range, and a token within that range.
  const int range = ceil_div(count, thread_count());
  float mass = 0;
  for (int i = thread_index() * range; i < min(count, (thread_index() + 1) * range); ++i) {
    if (weights[i] >= floor) mass += weights[i];
  }
  float left = draw.uniform * block_reduce(mass, shared, Sum());
  shared[thread_index()] = mass;
  __syncthreads();
  if (thread_index() > 0) return;
  const int first = find_drawn(shared, 0, thread_count(), floor, left) * range;
  const int chosen = find_drawn(weights, first, min(count, first + range), floor, left);
  a.ids[blockIdx.x] = chosen;
  a.values[blockIdx.x] = logf(weights[chosen]) * (a.untempered ? draw.temperature : 1);
  a.log_sum_exp[blockIdx.x] = logf(total);
}

int threads_for_vocabulary(int size) { return threads_for(ceil_div(size, 16), kMaxThreads); }

}  // namespace

void top_k(const TopK& a, Launcher& launcher) {
  launcher.launch(top_k_rows, a.rows, threads_for_vocabulary(a.vocabulary), sizeof(TopKShared), a);
}

void sample(const Sample& a, Launcher& launcher) {
  const int threads = threads_for_vocabulary(a.vocabulary);
  launcher.launch(sample_rows, a.rows, threads, threads * sizeof(float), a);
}

}  // namespace pf::cuda
