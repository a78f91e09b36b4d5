// From a row of logits to tokens: the best few, or one drawn at random. A block per row.
#include "cuda/launcher.h"
#include "cuda/softmax.cuh"

namespace pf::cuda {
namespace {

// A logit and its id as one number that is larger for the better token. Zero is no token.
PF_DEVICE uint64_t rank_of(float logit, int id) {
  if (!(logit > -kInfinity)) return 0;
  const uint32_t bits = __float_as_uint(logit + 0.0f);  // The sum turns -0 into 0.
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 0x80000000u;
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(id);
}

PF_DEVICE int id_of(uint64_t rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

struct TopKShared {
  uint64_t best[kMaxThreads];  // Of each thread's tokens, the best that is not yet listed.
  float reduce[kWarp];
};

// One warp takes the best token of all, `count` times, and looks again only at the few tokens of
// the thread that it came from.
PF_DEVICE void list_best(const TopK& a, const float* logits, TopKShared& shared) {
  const int lane = lane_index(), threads = thread_count();
  uint64_t column_best = 0;  // Of the threads lane, lane + 32, ...
  for (int t = lane; t < threads; t += kWarp) column_best = Max()(column_best, shared.best[t]);
  __syncwarp();

  for (int place = 0; place < a.count; ++place) {
    const uint64_t winner = warp_reduce(column_best, Max());
    const int id = id_of(winner);
    if (lane == 0) {
      a.ids[int64_t{blockIdx.x} * a.count + place] = id;
      a.values[int64_t{blockIdx.x} * a.count + place] = winner ? logits[id] : -kInfinity;
    }
    if (winner == 0 || place + 1 == a.count) continue;
    const int owner = id % threads, column = owner % kWarp;
    uint64_t next = 0;
    for (int i = owner + lane * threads; i < a.vocabulary; i += kWarp * threads) {
      if (const uint64_t rank = rank_of(logits[i], i); rank < winner) next = Max()(next, rank);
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
  shared.best[thread_index()] = rank_of(best, best_id);
  softmax.raise(block_reduce(softmax.largest, shared.reduce, Max()));
  const float total = block_reduce(softmax.total, shared.reduce, Sum());
  if (thread_index() == 0 && a.log_sum_exp) {
    a.log_sum_exp[blockIdx.x] = softmax.largest + logf(total);
  }
  if (thread_index() == 0 && a.wanted) a.picked[blockIdx.x] = logits[a.wanted[blockIdx.x]];
  if (warp_index() == 0) list_best(a, logits, shared);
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

// The highest floor that keeps a measure of `wanted`. Floats from 0 to 1 are ordered like their
// bits, so it is found bit by bit, without sorting.
PF_DEVICE float highest_floor(const float* weights, int count, float wanted, bool by_mass) {
  uint32_t floor = 0;
  for (uint32_t bit = 1u << 29; bit != 0; bit >>= 1) {
    if (measure(weights, count, __uint_as_float(floor | bit), by_mass) >= wanted) floor |= bit;
  }
  return __uint_as_float(floor);
}

// The last entry of at least `floor` at or before which `left` runs out; what was left before it.
PF_DEVICE int spend(const float* weights, int first, int last, float floor, float& left) {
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

// One block to a multiprocessor: to fit two, the compiler would spill registers.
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
    weights[i] = expf((weights[i] - largest) / draw.temperature);
    total += weights[i];
  }
  total = block_reduce(total, shared, Sum());

  float floor = 0;
  if (draw.top_k > 0 && draw.top_k < count)
    floor = highest_floor(weights, count, draw.top_k, false);
  if (draw.top_p < 1) {
    const float wanted = draw.top_p * measure(weights, count, floor, true);
    floor = fmaxf(floor, highest_floor(weights, count, wanted, true));
  }
  floor = fmaxf(floor, FLT_MIN);

  // Each thread sums a stretch of ids; one then walks the stretches, and then the chosen one.
  const int stretch = ceil_div(count, thread_count());
  float mass = 0;
  for (int i = thread_index() * stretch; i < min(count, (thread_index() + 1) * stretch); ++i) {
    if (weights[i] >= floor) mass += weights[i];
  }
  float left = draw.uniform * block_reduce(mass, shared, Sum());
  shared[thread_index()] = mass;
  __syncthreads();
  if (thread_index() > 0) return;
  const int first = spend(shared, 0, thread_count(), floor, left) * stretch;
  const int chosen = spend(weights, first, min(count, first + stretch), floor, left);
  a.ids[blockIdx.x] = chosen;
  a.values[blockIdx.x] = logf(weights[chosen]);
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
