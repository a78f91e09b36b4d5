// The shape of a tile: the part of a product whose sums stay in registers. The linear and attention
// kernels share it.
#pragma once

#include <type_traits>

#include "cpu/vec.h"

namespace pf::cpu::PF_ISA {

constexpr int kLine = 64;

inline void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }

// Six rows of four AVX-512 or two AVX2 vectors leave just enough registers for float operands.
constexpr int kFloatTileRows = 6;

// The width, in vectors, of the widest tile whose sums fit in three quarters of the registers.
constexpr int tile_vectors(int rows) {
  int vectors = kPanel / kLanes;
  while (rows * vectors > kRegisters * 3 / 4) vectors /= 2;
  return vectors;
}

// Divides rows into tiles of nearly equal height: a tile of one row costs almost as much as a full
// one. The first `taller` tiles have one more row.
struct Tiling {
  int tiles, height, taller;

  Tiling(int rows, int tallest)
      : tiles(ceil_div(rows, tallest)), height(rows / tiles), taller(rows % tiles) {}
  int rows(int tile) const { return height + (tile < taller); }
  // How many times the tiles walk down one block, each over a strip of its columns.
  int passes() const { return tiles * kPanel / (tile_vectors(rows(0)) * kLanes); }
};

#ifndef PF_BFLOAT16_PRODUCTS
// Only templates that are never instantiated name these.
Vec add_bfloat16_products(Vec, Vec, Vec);
Vec round_to_bfloat16(Vec, Vec);
#endif

// With kPaired, a lane of x and of w holds two bfloat16.
template <bool kPaired>
inline Vec add_products(Vec x, Vec w, Vec sum) {
  if constexpr (kPaired) return add_bfloat16_products(x, w, sum);
  return multiply_add(x, w, sum);
}

// Calls body with `rows`, from 1 to kMost, as a constant.
template <int kMost, class Body>
inline void with_rows(int rows, Body body) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return with_rows<kMost - 1>(rows, body);
  }
  body(std::integral_constant<int, kMost>());
}

}  // namespace pf::cpu::PF_ISA
