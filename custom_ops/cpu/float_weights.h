// How the linear kernel reads each type of float weight. A type widens two vectors at a time, in
// whatever order of columns is fastest, and `in_order` undoes that once the sums are complete.
#pragma once

#include <algorithm>

#include "cpu/vec.h"

namespace pf::cpu::PF_ISA {

// The most weight rows of a block.
constexpr int kDepth = 128;

// The part of one row that is multiplied by a block.
struct FloatInputs {
  static constexpr int kSize = kDepth;
  float values[kDepth];

  void set(const float* x, int count) {
    for (int i = 0; i < count; i += kLanes) store(values + i, load_first(x + i, count - i));
  }
};

// `Widened` is the type of a copy of what `load` gives.
template <class T>
struct FloatWeights {
  using Inputs = FloatInputs;
  using Widened = float;

  static void load(const T* row, int column, Vec* two) {
    two[0] = PF_ISA::load(row + column);
    two[1] = PF_ISA::load(row + column + kLanes);
  }
  static Vec multiply_add(Vec x, Vec w, Vec sum) { return PF_ISA::multiply_add(x, w, sum); }
  static constexpr uint32_t place_of(uint32_t column) { return column; }
};

// The even columns, and then the odd ones.
template <>
struct FloatWeights<BFloat> : FloatWeights<float> {
  static void load(const BFloat* row, int column, Vec* two) {
    Bits both;
    std::memcpy(&both, row + column, sizeof both);
    two[0] = Vec(both << 16);
    two[1] = Vec(both & 0xffff0000);
  }
  static constexpr uint32_t place_of(uint32_t column) { return column % 2 * kLanes + column / 2; }
};

#ifdef PF_BFLOAT16_PRODUCTS
// With bfloat16 dot products a lane holds two inputs or two weights, and stands where a float does.
// So two rows of a packed bfloat16 matrix count as one, of this type.
struct TwoRows {
  BFloat room[2];
};

struct Interleaved {
  BFloat pair[2];
};

struct RoundedInputs {
  static constexpr int kSize = 2 * kDepth;
  float values[kDepth];

  void set(const float* x, int count) {
    for (int i = 0; i < count; i += 2 * kLanes) {
      const Vec second =
          i + kLanes < count ? load_first(x + i + kLanes, count - i - kLanes) : Vec{};
      store(values + i / 2, round_to_bfloat16(load_first(x + i, count - i), second));
    }
  }
};

template <>
struct FloatWeights<Interleaved> {
  using Inputs = RoundedInputs;
  using Widened = Interleaved;

  static void load(const Interleaved* row, int column, Vec* two) {
    FloatWeights<float>::load(reinterpret_cast<const float*>(row), column, two);
  }
  static Vec multiply_add(Vec x, Vec w, Vec sum) { return add_bfloat16_products(x, w, sum); }
};

// Of every eight columns the first four, and then the others.
template <>
struct FloatWeights<TwoRows> : FloatWeights<Interleaved> {
  static void load(const TwoRows* rows, int column, Vec* two) {
    const BFloat* upper = reinterpret_cast<const BFloat*>(rows) + column;
    interleave(upper, upper + kPanel, two);
  }
  static constexpr uint32_t place_of(uint32_t column) {
    return column / 4 % 2 * kLanes + column / 8 * 4 + column % 4;
  }
};
#endif

// Loads one vector of a row's sums.
template <class T>
inline Vec in_order(const float* sums, int column) {
  using Weights = FloatWeights<T>;
  if constexpr (Weights::place_of(kLanes / 2) == kLanes / 2) return load(sums + column);
  const float* two = sums + column / (2 * kLanes) * 2 * kLanes;
  const Vec a = load(two), b = load(two + kLanes);
  if (two == sums + column) return shuffle(a, b, [](uint32_t i) { return Weights::place_of(i); });
  return shuffle(a, b, [](uint32_t i) { return Weights::place_of(kLanes + i); });
}

}  // namespace pf::cpu::PF_ISA
