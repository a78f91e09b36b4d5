// The linear kernel for a few rows: norm, product and epilogue in one launch, in float32.
//
// A decoding step is a chain of small products, bound by latency. So a block takes only one memory
// sector's width of columns, which spreads even a small matrix over many multiprocessors, and its
// threads load their weights into registers while the previous kernel is still running.
#include "cuda/few_rows.cuh"
#include "cuda/row_math.cuh"

namespace pf::cuda {
namespace {

// What a kernel may assume. Each assumption frees registers for weights.
enum class Case { kOneChunkNoNorm, kOneChunk, kAligned, kAny };

template <class T, int kRows, int kDepth, Case kCase>
using StripFor = Strip<T, kRows, kDepth, kCase <= Case::kAligned>;

// The grid is [strips, ceil(rows / kRows)].
template <class T, int kRows, int kDepth, Case kCase>
__global__ void __launch_bounds__(kMaxStripThreads, 1) few_rows(const Linear a) {
  constexpr bool kOneChunk = kCase <= Case::kOneChunk;
  const Norm norm = kCase == Case::kOneChunkNoNorm ? Norm{} : a.norm;
  const Matrix& w = a.weight;

  StripFor<T, kRows, kDepth, kCase> strip(blockIdx.x);
  let_successor_start();
  strip.load(w, 0);
  wait_for_predecessor();

  const int first_row = blockIdx.y * kRows, rows = min(kRows, a.rows - first_row);
  Output output;
  const auto load_output = [&] {
    if (strip.has_output(w, rows)) output.load(a, first_row + strip.out_row(), strip.out_column());
  };
  // Loading the epilogue's operands now hides latency, but a loop over chunks needs the registers.
  if (kOneChunk) load_output();

  const Rows x = a.x.from_row(first_row);
  const Normalizer<kRows> normalizer(norm, x, rows, w.in, shared_memory<float>());
  const auto inputs_at = [&](int k) {
    const bool inside = k < w.in;
    const float gain = inside ? gain_at(norm, k) : 0, bias = inside ? bias_at(norm, k) : 0;
    InputColumn<kRows> inputs;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      inputs.x[r] = inside && r < rows ? normalizer.apply(r, x[r][k], gain, bias) : 0;
    }
    return inputs;
  };
  float sums[kRows * kPackColumns<T>] = {};
  for (int chunk = 0; chunk < (kOneChunk ? 1 : w.in); chunk += kOneChunk ? 1 : strip.chunk_size()) {
    if (chunk > 0) strip.load(w, chunk);
    strip.accumulate(chunk, inputs_at, sums);
  }
  if (!kOneChunk) load_output();
  const float sum = strip.reduce(sums, output.y);
  if (output.y) output.store(a, sum);
}

template <class T, int kRows, int kDepth, Case kCase>
void launch_few_rows(const Linear& a, Launcher& launcher) {
  using Block = StripFor<T, kRows, kDepth, kCase>;
  const int threads = Block::threads(a.weight);
  const dim3 blocks(ceil_div(a.weight.out, Block::kColumns), ceil_div(a.rows, kRows));
  launcher.launch(few_rows<T, kRows, kDepth, kCase>, blocks, threads, Block::shared_bytes(threads),
                  a);
}

// Until the block is full, fewer weight rows per thread give more threads, each with less to sum.
template <class T, int kRows>
void choose_depth(const Linear& a, Launcher& launcher) {
  constexpr int kMostDown = kMaxStripThreads / kAcross, kDepth = kShallow<T>;
  const bool shallow = a.weight.in <= kDepth * kMostDown;
  if (a.norm.kind == NormKind::kNone && a.weight.in <= kDeep<T> * kMostDown) {
    if (shallow) return launch_few_rows<T, kRows, kDepth, Case::kOneChunkNoNorm>(a, launcher);
    return launch_few_rows<T, kRows, kDeep<T>, Case::kOneChunkNoNorm>(a, launcher);
  }
  if (shallow) return launch_few_rows<T, kRows, kDepth, Case::kOneChunk>(a, launcher);
  launch_few_rows<T, kRows, kDepth, Case::kAligned>(a, launcher);
}

template <class T>
void choose_shape(const Linear& a, Launcher& launcher) {
  if constexpr (sizeof(T) > 1) {
    if (!is_aligned(a.weight) || a.weight.row_stride() % kPackColumns<T> != 0) {
      return launch_few_rows<T, 4, 2, Case::kAny>(a, launcher);
    }
  }
  (a.rows == 1 ? choose_depth<T, 1> : choose_depth<T, 4>)(a, launcher);
}

}  // namespace

void linear_of_few_rows(const Linear& a, Launcher& launcher) {
  constexpr int kMostRows = 65535;  // The limit of a grid's second axis.
  for (int first = 0; first < a.rows; first += kMostRows) {
    Linear part = a;
    part.x.data = a.x[first];
    part.y.data = a.y[first];
    part.rows = std::min(kMostRows, a.rows - first);
    with_element_type(a.weight, [&](auto type) { choose_shape<decltype(type)>(part, launcher); });
  }
}

}  // namespace pf::cuda
