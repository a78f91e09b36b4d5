// The kernels that only move or rescale rows.
#include "core/base/tensor.h"
#include "cuda/launcher.h"
#include "cuda/row_math.cuh"
#include "cuda/weights.cuh"

namespace pf::cuda {
namespace {

__global__ void embed_rows(const Embed a) {
  begin_kernel();
  const int row = blockIdx.x, token = a.tokens[row], width = a.table.in;
  const int column = a.column_of(token);
  const float* given = a.vector_of(row);
  for (int i = thread_index(); i < width; i += thread_count()) {
    const float word = given ? given[i] : column < 0 ? 0 : element_of(a.table, i, column) * a.scale;
    const float place = a.positions ? a.positions[int64_t{a.position[row]} * width + i] : 0;
    a.y[row][i] = word + place + (a.types ? a.types[int64_t{a.type[row]} * width + i] : 0);
  }
}

__global__ void normalize_rows(const Normalize a) {
  begin_kernel();
  const Rows x{a.x[blockIdx.x], 0};
  const Normalizer<1> normalizer(a.norm, x, 1, a.width, shared_memory<float>());
  for (int i = thread_index(); i < a.width; i += thread_count()) {
    float& y = a.y[blockIdx.x][i];
    y = (a.add ? y : 0) + normalizer.apply(0, x[0][i], gain_at(a.norm, i), bias_at(a.norm, i));
  }
}

// One block handles one head of one row. A thread takes the pairs of elements that rotate together.
__global__ void rotate_heads(const Rotate a) {
  begin_kernel();
  const int heads = a.query_heads + a.key_heads;
  const int row = blockIdx.x / heads, head = blockIdx.x % heads;
  const Norm norm = head < a.query_heads ? a.query_norm : a.key_norm;
  float* x = a.x[row] + head * a.head_size;
  const Normalizer<1> normalizer(norm, {x, 0}, 1, a.head_size, shared_memory<float>());
  const auto normed = [&](int i) {
    return normalizer.apply(0, x[i], gain_at(norm, i), bias_at(norm, i));
  };
  if (!a.frequencies) {
    for (int i = thread_index(); i < a.head_size; i += thread_count()) x[i] = normed(i);
    return;
  }
  const int half = a.head_size / 2;
  for (int j = thread_index(); j < half; j += thread_count()) {
    float sine, cosine;
    sincosf(a.position_of(row, j) * a.frequencies[j], &sine, &cosine);
    const float low = normed(j) * a.scale, high = normed(half + j) * a.scale;
    x[j] = low * cosine - high * sine;
    x[half + j] = high * cosine + low * sine;
  }
}

__global__ void shorten_rows(const ApplyLengths a) {
  begin_kernel();
  a.apply(blockIdx.x, lane_index(), kWarp);
}

template <class T>
__global__ void append_rows(const Append a) {
  begin_kernel();
  const int row = blockIdx.x, size = a.cache.head_size;
  const int sequence = a.sequence[row], position = a.position[row];
  if (sequence < 0) return;
  const int slot = a.slots.find(sequence, position);
  for (int i = thread_index(); i < a.cache.heads * size; i += thread_count()) {
    const float key = a.keys[row][i], value = a.values[row][i];
    const auto place = [&](const Plane& plane) -> T& {
      return static_cast<T*>(
          plane.data)[plane.start(slot, i / size, position) + plane.within(i % size)];
    };
    narrow(a.cache.storable(key), place(a.cache.keys));
    narrow(a.cache.storable(value), place(a.cache.values));
  }
}

template <class From, class To>
__global__ void convert_elements(const From* from, To* to, int64_t count) {
  begin_kernel();
  for (int64_t i = int64_t{blockIdx.x} * thread_count() + thread_index(); i < count;
       i += int64_t{gridDim.x} * thread_count()) {
    narrow(widen(from[i]), to[i]);
  }
}

__global__ void copy_runs(const CopyAll a) {
  begin_kernel();
  const CopyAll::Copy copy = a.copies[blockIdx.x];
  for (int i = thread_index(); i < copy.words; i += thread_count()) copy.to[i] = copy.from[i];
}

__global__ void take_fingerprints(const Fingerprint a) {
  begin_kernel();
  const int at = blockIdx.x;
  const uint32_t own =
      a.partial_sum(at / kFingerprintSize, at % kFingerprintSize, lane_index(), kWarp);
  const uint32_t sum = warp_reduce(own, [](uint32_t x, uint32_t y) { return x + y; });
  if (lane_index() == 0) a.out[at] = sum;
}

}  // namespace

void embed(const Embed& a, Launcher& launcher) {
  launcher.launch(embed_rows, a.rows, threads_for(a.table.in, kMaxThreads), 0, a);
}

void normalize(const Normalize& a, Launcher& launcher) {
  launcher.launch(normalize_rows, a.rows, threads_for(a.width), kWarp * sizeof(float), a);
}

void rotate(const Rotate& a, Launcher& launcher) {
  const int blocks = checked_size("rows x heads", {a.rows, a.query_heads + a.key_heads});
  launcher.launch(rotate_heads, blocks, threads_for(ceil_div(a.head_size, 2)),
                  sizeof(float) * kWarp, a);
}

void apply_lengths(const ApplyLengths& a, Launcher& launcher) {
  launcher.launch(shorten_rows, a.rows, kWarp, 0, a);
}

void append(const Append& a, Launcher& launcher) {
  const int threads = threads_for(a.cache.heads * a.cache.head_size, kMaxThreads);
  with_type(a.cache.dtype, [&](auto type) {
    launcher.launch(append_rows<decltype(type)>, a.rows, threads, 0, a);
  });
}

void convert(const Convert& a, Launcher& launcher) {
  const int threads = threads_for(a.count);
  const int64_t blocks =
      std::min<int64_t>(ceil_div(a.count, threads), 8 * launcher.multiprocessors);
  with_type(a.from_dtype, [&](auto from) {
    with_type(a.to_dtype, [&](auto to) {
      using From = decltype(from);
      using To = decltype(to);
      launcher.launch(convert_elements<From, To>, static_cast<int>(blocks), threads, 0,
                      static_cast<const From*>(a.from), static_cast<To*>(a.to), a.count);
    });
  });
}

void copy_all(const CopyAll& a, Launcher& launcher) {
  launcher.launch(copy_runs, a.count, kWarp, 0, a);
}

void fingerprint(const Fingerprint& a, Launcher& launcher) {
  launcher.launch(take_fingerprints, a.count * kFingerprintSize, kWarp, 0, a);
}

}  // namespace pf::cuda
