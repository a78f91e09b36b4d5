// The linear kernel for 8-bit weights. Each group of a row's inputs becomes integers with a scale,
// so that one instruction does two or four multiply-adds per lane. A group's sum is exact, and the
// groups are added in order, so a row's bits do not depend on its batch.
#include "cpu/linear.h"

namespace pf::cpu::PF_ISA {
namespace {

// A product may need a register on its way to the sum, so tiles have fewer rows than for floats.
constexpr int kBlockBytes = block_bytes(8);
constexpr int kTileRows = kRegisters == 16 ? 4 : 6;

// One group of one row's inputs, quantised to the integers from -kTop to kTop.
template <class T, int kTop>
struct Inputs {
  static constexpr int kSize = kGroup;
  T values[kSize];
  float scale;
  int32_t start;  // The initial value of the group's sums: see Quads.

  void set(const float* x, int count) {
    Vec v[kGroup / kLanes];
    // Compared as integers, so that a NaN is the largest and reaches the scale.
    const auto larger = [](Vec a, Vec b) { return Ints(a) > Ints(b) ? a : b; };
    Vec sizes = splat(1e-30f), total{};
    PF_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) {
      v[i / kLanes] = i < count ? load_first(x + i, count - i) : Vec{};
      sizes = larger(sizes, Vec(Ints(v[i / kLanes]) & 0x7fffffff));
    }
    const float largest = fold(sizes, larger);
    scale = largest / kTop;
    int32_t rounded[kGroup];
    PF_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) {
      // Adding 1.5 * 2^23 rounds to an integer and leaves that integer in the low bits.
      const Vec shifted = multiply_add(v[i / kLanes], splat(kTop / largest), splat(0x1.8p23f));
      std::memcpy(rounded + i, &shifted, sizeof shifted);
      total += shifted - 0x1.8p23f;
    }
    std::copy_n(rounded, kGroup, values);
    start = sizeof(T) == 1 && largest < kInfinity ? -128 * static_cast<int32_t>(sum_of(total)) : 0;
  }
};

// Multiplies inputs of 16 bits by a block as it is stored, two weight rows per instruction.
template <int kTop>
struct Pairs {
  using Input = Inputs<int16_t, kTop>;
  static constexpr int kDepth = 2;

  static const int8_t* lay_out(const int8_t* block, int8_t*) { return block; }
  static Ints load(const int8_t* from) { return load_pairs(from); }
  static Ints add(Ints x, Ints w, Ints sum) { return add_pair_products(x, w, sum); }
};

#ifdef PF_QUAD_PRODUCTS
// Multiplies inputs of 8 bits by a copy of the block with four rows side by side. The instruction
// needs one side unsigned, so the copy is 128 too high, and Inputs::start subtracts the excess.
struct Quads {
  using Input = Inputs<int8_t, INT8_MAX>;
  static constexpr int kDepth = 4;

  static const int8_t* lay_out(const int8_t* block, int8_t* copy) {
    using Words = uint16_t __attribute__((vector_size(sizeof(Vec))));
    Words zip;
    for (int i = 0; i < 2 * kLanes; ++i) zip[i] = i % 2 * 2 * kLanes + i / 2;
    for (int k = 0; k < kGroup; k += 4) {
      for (int c = 0; c < kPanel; c += 2 * kLanes) {
        const Words upper = Words(load(block + k * kPanel + 2 * c)) ^ 0x8080;
        const Words lower = Words(load(block + (k + 2) * kPanel + 2 * c)) ^ 0x8080;
        const Words both[] = {__builtin_shuffle(upper, lower, zip),
                              __builtin_shuffle(upper, lower, zip + kLanes)};
        std::memcpy(copy + k * kPanel + 4 * c, both, sizeof both);
      }
    }
    return copy;
  }
  static Ints load(const int8_t* from) {
    Ints v;
    std::memcpy(&v, from, sizeof v);
    return v;
  }
  static Ints add(Ints x, Ints w, Ints sum) { return add_quad_products(x, w, sum); }
};
#endif

// sums[kRows][kVectors * kLanes] += x[kRows] @ some columns of a block.
template <class Method, int kRows, int kVectors>
inline void multiply_tile(const typename Method::Input* x, const int8_t* values,
                          const float* scales, float* sums, Prefetcher& ahead) {
  Ints total[kRows][kVectors];
  PF_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PF_UNROLL
    for (Ints& each : total[r]) each = Ints{} + x[r].start;
  }
  for (int k = 0; k < kGroup; k += Method::kDepth) {
    ahead.fetch<ceil_div(Method::kDepth * kVectors * kLanes, kLine)>();
    PF_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Ints weights = Method::load(values + k * kPanel + Method::kDepth * v * kLanes);
      PF_UNROLL
      for (int r = 0; r < kRows; ++r) {
        int32_t inputs;
        std::memcpy(&inputs, x[r].values + k, sizeof inputs);
        total[r][v] = Method::add(Ints{} + inputs, weights, total[r][v]);
      }
    }
  }
  PF_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PF_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* sum = sums + r * kPanel + v * kLanes;
      const Vec part = __builtin_convertvector(total[r][v], Vec) * x[r].scale;
      store(sum, multiply_add(part, load(scales + v * kLanes), load(sum)));
    }
  }
}

// Multiplies up to kRows rows by the whole width of a block.
template <class Method, int kRows = kTileRows>
void multiply_rows(int rows, const typename Method::Input* x, const int8_t* values,
                   const float* scales, float* sums, Prefetcher& ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_rows<Method, kRows - 1>(rows, x, values, scales, sums, ahead);
  }
  constexpr int kVectors = tile_vectors(kRows);
  Prefetcher own = ahead;
  for (int c = 0; c < kPanel; c += kVectors * kLanes) {
    multiply_tile<Method, kRows, kVectors>(x, values + Method::kDepth * c, scales + c, sums + c,
                                           own);
  }
  ahead = own;
}

template <class Method>
void compute_panel(const Linear& a, const WorkItem<typename Method::Input>& item) {
  const int rows = item.rows, panel = item.first_panel;
  const typename Method::Input* x = item.x;
  float* sums = item.sums;
  const Tiling tiling(rows, kTileRows);
  const int step = ceil_div(kBlockBytes, tiling.passes() * kGroup / Method::kDepth);
  for (int group = 0; group < a.weight.groups(); ++group, x += rows) {
    const int8_t* block = a.weight.block(panel, group);
    const auto* stored = reinterpret_cast<const BFloat*>(block + kBlockValues);
    alignas(kLine) float scales[kPanel];
    for (int c = 0; c < kPanel; ++c) scales[c] = widen(stored[c]);
    alignas(kLine) int8_t copy[kBlockValues];
    const int8_t* values = Method::lay_out(block, copy);
    Prefetcher ahead{reinterpret_cast<const char*>(block + kBlockBytes), step};
    for (int tile = 0, row = 0; row < rows; row += tiling.rows(tile++)) {
      multiply_rows<Method>(tiling.rows(tile), x + row, values, scales, sums + row * kPanel, ahead);
    }
  }
  finish(a, item, [](const float* row, int column) { return load(row + column); });
}

template <class Method>
void multiply(const Linear& a, const Workspace& workspace) {
  for_each_work_item<typename Method::Input>(
      a, workspace, {.panels_per_item = 1},
      [](const Linear& product, const auto& item) { compute_panel<Method>(product, item); });
}

}  // namespace

void linear_int8(const Linear& a, const Workspace& workspace) {
#ifdef PF_QUAD_PRODUCTS
  // Quads and Pairs give the same sums. For one tile of rows, the copy that Quads makes costs more
  // than it saves.
  if (a.weight.rounds_inputs) {
    return a.rows > kTileRows ? multiply<Quads>(a, workspace)
                              : multiply<Pairs<INT8_MAX>>(a, workspace);
  }
#endif
  multiply<Pairs<INT16_MAX>>(a, workspace);
}

}  // namespace pf::cpu::PF_ISA
