// The linear kernel for 8-bit weights. Each group of a row's inputs becomes 16-bit integers with a
// scale, which is 256 times finer than the weights and lets one instruction do two multiply-adds
// per lane. A group's sum is exact, and the groups are added in order, so a row's bits do not
// depend on its batch.
#include "cpu/linear.h"

namespace pf::cpu::PF_ISA {
namespace {

// A product needs a register on its way to the sum, so tiles are lower than for floats.
constexpr int kTileRows = kRegisters == 16 ? 4 : 6;

// One group of one row's inputs.
struct Inputs {
  static constexpr int kSize = kGroup;
  int16_t values[kSize];
  float scale;

  void set(const float* x, int count);
};

void Inputs::set(const float* x, int count) {
  using Shorts = int16_t __attribute__((vector_size(sizeof(Vec) / 2)));
  Vec v[kGroup / kLanes];
  // Compared as integers, so that a NaN is the largest and reaches the scale.
  const auto larger = [](Vec a, Vec b) { return Ints(a) > Ints(b) ? a : b; };
  Vec sizes = splat(1e-30f);
  PF_UNROLL
  for (int i = 0; i < kGroup; i += kLanes) {
    v[i / kLanes] = i < count ? load_first(x + i, count - i) : Vec{};
    sizes = larger(sizes, Vec(Ints(v[i / kLanes]) & 0x7fffffff));
  }
  const float largest = fold(sizes, larger);
  scale = largest / 32767;
  PF_UNROLL
  for (int i = 0; i < kGroup; i += kLanes) {
    // Adding 1.5 * 2^23 rounds to an integer and leaves that integer in the low bits.
    const Vec shifted = multiply_add(v[i / kLanes], splat(32767 / largest), splat(0x1.8p23f));
    const Shorts rounded = __builtin_convertvector(Ints(shifted), Shorts);
    std::memcpy(values + i, &rounded, sizeof rounded);
  }
}

// sums[kRows][kVectors * kLanes] += x[kRows] @ some columns of a block.
template <int kRows, int kVectors>
inline void multiply_tile(const Inputs* x, const int8_t* values, const float* scales, float* sums,
                          Ahead& ahead) {
  Ints total[kRows][kVectors] = {};
  for (int k = 0; k < kGroup; k += 2) {
    ahead.fetch<ceil_div(2 * kVectors * kLanes, kLine)>();
    PF_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Ints weights = load_pairs(values + k * kPanel + 2 * v * kLanes);
      PF_UNROLL
      for (int r = 0; r < kRows; ++r) {
        int32_t pair;
        std::memcpy(&pair, x[r].values + k, sizeof pair);
        total[r][v] = add_pair_products(Ints{} + pair, weights, total[r][v]);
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

// Up to kRows rows times the whole width of a block.
template <int kRows = kTileRows>
void multiply_rows(int rows, const Inputs* x, const int8_t* block, const float* scales, float* sums,
                   Ahead& ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_rows<kRows - 1>(rows, x, block, scales, sums, ahead);
  }
  constexpr int kVectors = tile_vectors(kRows);
  Ahead own = ahead;
  for (int c = 0; c < kPanel; c += kVectors * kLanes) {
    multiply_tile<kRows, kVectors>(x, block + 2 * c, scales + c, sums + c, own);
  }
  ahead = own;
}

void compute_panel(const Linear& a, const Share<Inputs>& share) {
  const int rows = share.rows, panel = share.first_panel;
  const Inputs* x = share.x;
  float* sums = share.sums;
  const int tiles = ceil_div(rows, kTileRows);
  const int passes = tiles * kPanel / (tile_vectors(std::min(rows, kTileRows)) * kLanes);
  const int step = ceil_div(kBlockBytes, passes * kGroup / 2);
  for (int group = 0; group < a.weight.groups(); ++group, x += rows) {
    const int8_t* block = a.weight.block(panel, group);
    const auto* stored = reinterpret_cast<const BFloat*>(block + kBlockValues);
    alignas(kLine) float scales[kPanel];
    for (int c = 0; c < kPanel; ++c) scales[c] = widen(stored[c]);
    Ahead ahead{reinterpret_cast<const char*>(block + kBlockBytes), step};
    for (int row = 0; row < rows; row += kTileRows) {
      multiply_rows(rows - row, x + row, block, scales, sums + row * kPanel, ahead);
    }
  }
  for (int r = 0; r < rows; ++r) {
    finish_row(a, panel, share.y[r], [&](int column) { return load(sums + r * kPanel + column); });
  }
}

}  // namespace

void linear_int8(const Linear& a, const Workshop& shop) {
  share_out<Inputs>(a, shop, 1, 0, [&](const Share<Inputs>& share) { compute_panel(a, share); });
}

}  // namespace pf::cpu::PF_ISA
