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

// The element type of a quantised matrix. Its size is one byte, which no float type's is.
template <int kBits>
struct Quantised {
  static constexpr int kRun = kBits == 8 ? 2 : 8;  // So many rows of a column lie side by side.
};

// Calls body with a value of the element type of a quantised matrix.
template <class Body>
void with_quantised_type(const Matrix& w, Body body) {
  if (w.bits == 4) return body(Quantised<4>());
  body(Quantised<8>());
}

// Calls body with a value of the C++ type of a matrix's elements.
template <class Body>
void with_element_type(const Matrix& w, Body body) {
  if (w.is_quantised()) return with_quantised_type(w, body);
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

// Returns the levels of the four codes in the low 16 bits, as bytes. A permutation picks among
// eight bytes, so two look up a code's low three bits, and a third picks by its high bit.
PF_DEVICE uint32_t levels_of(uint32_t codes) {
  const auto pick = [&](uint64_t levels) {
    return __byte_perm(uint32_t(levels), uint32_t(levels >> 32), codes & 0x7777);
  };
  return __byte_perm(pick(kLowLevels), pick(kHighLevels), 0x3210 | (codes & 0x8888) >> 1);
}

// With quantised weights a thread takes neighbouring rows, because they have the same scales.
template <int kBits, int kDepth>
struct Fragment<Quantised<kBits>, kDepth, true> {
  static constexpr int kRun = Quantised<kBits>::kRun, kRunBytes = kRun * kBits / 8;
  static constexpr int kLoads = kPackColumns<Quantised<kBits>> * kRunBytes / 16;
  static_assert(kGroup % kDepth == 0 && kDepth % kRun == 0);
  uint4 runs[kDepth / kRun][kLoads], scales;

  static PF_DEVICE int staged_at(int row, int down) { return row % kDepth * down + row / kDepth; }

  PF_DEVICE void load(Matrix w, int chunk, int own, int, int column) {
    w.bits = kBits;  // It is so already, but now the compiler knows.
    const int first = chunk + own * kDepth;
    const auto read = [&](const void* from) {
      return first < w.in && column < w.out ? *static_cast<const uint4*>(from) : uint4{0, 0, 0, 0};
    };
    const int8_t* values = w.value_at(first, column);
#pragma unroll
    for (int i = 0; i < kDepth / kRun; ++i) {
#pragma unroll
      for (int j = 0; j < kLoads; ++j) runs[i][j] = read(values + i * kRunBytes * kPanel + j * 16);
    }
    scales = read(w.scale_at(first, column));
  }

  PF_DEVICE float at(int i, int column) const {
    return value(runs[i / kRun], i % kRun, column) *
           widen_scale(unpack<uint16_t>(scales).values[column]);
  }

 private:
  static PF_DEVICE int8_t value(const uint4* run, int row, int column) {
    if constexpr (kBits == 8) {
      return unpack<int8_t>(run[0]).values[2 * column + row];
    } else {
      // From the lowest bits up, a column's word has the codes of rows 0, 4, 1, 5, 2, 6, 3 and 7.
      const uint32_t word = unpack<uint32_t>(run[column / 4]).values[column % 4];
      const int place = row % 4 * 2 + row / 4;
      return static_cast<int8_t>(levels_of(word >> place / 4 * 16) >> place % 4 * 8);
    }
  }
};

}  // namespace pf::cuda
