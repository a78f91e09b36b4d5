// Reads a weight matrix: one element, or the fragment that a thread keeps in registers.
#pragma once

#include "cuda/device.cuh"

namespace pf::cuda {

PF_DEVICE float widen_scale(uint16_t bits) { return __uint_as_float(uint32_t{bits} << 16); }

PF_DEVICE float element_of(const Matrix& w, int row, int column) {
  if (w.is_quantised()) return w.value(row, column) * widen_scale(*w.scale_at(row, column));
  const int64_t at = w.offset(row, column);
  if (w.dtype == PF_FLOAT16) return widen(static_cast<const __half*>(w.data)[at]);
  if (w.dtype == PF_BFLOAT16) return widen(static_cast<const __nv_bfloat16*>(w.data)[at]);
  return static_cast<const float*>(w.data)[at];
}

// Calls body with a value of the C++ type of a matrix's elements.
template <class Body>
void with_element_type(const Matrix& w, Body body) {
  if (w.is_quantised()) return body(int8_t());
  with_type(w.dtype, body);
}

// A pack is the neighbouring columns that one 128-bit load reads.
template <class T>
constexpr int kPackColumns = sizeof(T) == 4 ? 4 : 8;

template <class T, int kCount>
struct alignas(16) Unpacked {
  T values[kCount];
};

template <class T>
PF_DEVICE Unpacked<T, 16 / sizeof(T)> unpack(const uint4& bits) {
  Unpacked<T, 16 / sizeof(T)> pack;
  memcpy(static_cast<void*>(&pack), &bits, sizeof pack);
  return pack;
}

// One thread's kDepth rows of one pack. A chunk of kDepth * down rows is divided among `down`
// threads, and thread `own` multiplies its row i by the input that is staged at own + i * down.
// Weights past the matrix's end read as zero. With kAligned, whole packs may be loaded at once.
template <class T, int kDepth, bool kAligned>
struct Fragment {
  uint4 bits[kDepth];

  static PF_DEVICE int staged_at(int row, int) { return row; }

  PF_DEVICE void load(const Matrix& w, int chunk, int own, int down, int column) {
    const T* next = static_cast<const T*>(w.data) + w.offset(chunk + own, column);
    const int left = column < w.out ? w.in - chunk - own : 0;
#pragma unroll
    for (int i = 0; i < kDepth; ++i, next += down * w.row_stride()) {
      bits[i] = i * down < left ? load_pack(next, w.out - column) : uint4{0, 0, 0, 0};
    }
  }

  PF_DEVICE float at(int i, int column) const { return widen(unpack<T>(bits[i]).values[column]); }

 private:
  static PF_DEVICE uint4 load_pack(const T* from, int columns_left) {
    if constexpr (kAligned) {
      return *reinterpret_cast<const uint4*>(from);
    } else {
      Unpacked<T, kPackColumns<T>> pack;
#pragma unroll
      for (int c = 0; c < kPackColumns<T>; ++c) {
        narrow(c < columns_left ? widen(from[c]) : 0, pack.values[c]);
      }
      uint4 loaded;
      memcpy(&loaded, &pack, sizeof loaded);
      return loaded;
    }
  }
};

// With 8-bit weights a thread takes neighbouring rows, because they have the same scales.
template <int kDepth>
struct Fragment<int8_t, kDepth, true> {
  static_assert(kGroup % kDepth == 0);
  uint4 pairs[kDepth / 2], scales;

  static PF_DEVICE int staged_at(int row, int down) { return row % kDepth * down + row / kDepth; }

  PF_DEVICE void load(const Matrix& w, int chunk, int own, int, int column) {
    const int first = chunk + own * kDepth;
    const auto read = [&](const void* from) {
      return first < w.in && column < w.out ? *static_cast<const uint4*>(from) : uint4{0, 0, 0, 0};
    };
    const int8_t* values = w.value_at(first, column);
#pragma unroll
    for (int i = 0; i < kDepth / 2; ++i) pairs[i] = read(values + i * 2 * kPanel);
    scales = read(w.scale_at(first, column));
  }

  PF_DEVICE float at(int i, int column) const {
    return unpack<int8_t>(pairs[i / 2]).values[2 * column + i % 2] *
           widen_scale(unpack<uint16_t>(scales).values[column]);
  }
};

}  // namespace pf::cuda
