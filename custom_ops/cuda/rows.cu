// The kernels that only move or rescale rows.
#include "cuda/launcher.h"
#include "cuda/row_math.cuh"

namespace pf::cuda {
namespace {

template <class T>
__global__ void embed_rows(const Embed a) {
  take_turn();
  const int row = blockIdx.x, token = a.tokens[row], width = a.table.in;
  for (int i = thread_index(); i < width; i += thread_count()) {
    const T word = static_cast<const T*>(a.table.data)[a.table.offset(i, token)];
    const float place = a.positions ? a.positions[int64_t{a.position[row]} * width + i] : 0;
    a.y[row][i] = (token == a.zero_id ? 0 : widen(word) * a.scale) + place;
  }
}

__global__ void normalize_rows(const Normalize a) {
  take_turn();
  const Rows x{a.x[blockIdx.x], 0};
  const Normalizer<1> normalizer(a.norm, x, 1, a.width, shared_memory<float>());
  for (int i = thread_index(); i < a.width; i += thread_count()) {
    a.y[blockIdx.x][i] = normalizer.apply(0, x[0][i], gain_at(a.norm, i), bias_at(a.norm, i));
  }
}

template <class T>
__global__ void append_rows(const Append a) {
  take_turn();
  const int row = blockIdx.x, size = a.cache.head_size;
  const int sequence = a.sequence[row], position = a.position[row];
  for (int i = thread_index(); i < a.cache.heads * size; i += thread_count()) {
    const float key = a.keys[row][i], value = a.values[row][i];
    const auto place = [&](const Plane& plane) -> T& {
      return static_cast<T*>(
          plane.data)[plane.start(sequence, i / size, position) + plane.within(i % size)];
    };
    narrow(key, place(a.cache.keys));
    narrow(value, place(a.cache.values));
  }
}

template <class From, class To>
__global__ void convert_elements(const From* from, To* to, int64_t count) {
  take_turn();
  for (int64_t i = int64_t{blockIdx.x} * thread_count() + thread_index(); i < count;
       i += int64_t{gridDim.x} * thread_count()) {
    narrow(widen(from[i]), to[i]);
  }
}

__global__ void take_fingerprints(const Fingerprint a) {
  take_turn();
  a.take(blockIdx.x, thread_index());
}

}  // namespace

void embed(const Embed& a, Launcher& launcher) {
  with_type(a.table.dtype, [&](auto type) {
    launcher.launch(embed_rows<decltype(type)>, a.rows, threads_for(a.table.in, kMaxThreads), 0, a);
  });
}

void normalize(const Normalize& a, Launcher& launcher) {
  launcher.launch(normalize_rows, a.rows, threads_for(a.width), kWarp * sizeof(float), a);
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

void fingerprint(const Fingerprint& a, Launcher& launcher) {
  launcher.launch(take_fingerprints, a.count, kFingerprintSize, 0, a);
}

}  // namespace pf::cuda
