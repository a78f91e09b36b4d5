// The mixture-of-experts kernels of core/kernels/experts.h.
//
// Only the device knows how many rows an expert has, so a grid covers the most experts that could
// have any. A block keeps a strip of one expert's weights in registers while all its rows pass by.
#include "cuda/few_rows.cuh"
#include "cuda/row_math.cuh"

namespace pf::cuda {
namespace {

__global__ void admit_rows(const LimitCapacity a) {
  begin_kernel();
  const int expert = blockIdx.x * thread_count() + thread_index();
  if (expert < a.experts) a.admit(expert);
}

// One warp places one expert's choices after those of all lower experts, in the order of its lanes.
__global__ void sort_choices(const Routing a) {
  begin_kernel();
  const int expert = blockIdx.x;
  int lower = 0, count = 0;
  for (int choice = lane_index(); choice < a.choices(); choice += kWarp) {
    const int e = a.expert_of(choice);
    lower += e >= 0 && e < expert;
    count += e == expert;
  }
  const int first = warp_reduce(lower, [](int x, int y) { return x + y; });
  int next = first;
#pragma unroll
  for (int mask = 1; mask < kWarp; mask *= 2) {
    const int others = from_lane_xor(count, mask);
    if (lane_index() & mask) next += others;
    count += others;
  }
  if (lane_index() == 0) {
    a.offsets[expert] = first;
    if (expert == a.experts - 1) a.offsets[a.experts] = first + count;
  }
  for (int choice = lane_index(); choice < a.choices(); choice += kWarp) {
    if (a.expert_of(choice) == expert) a.place(choice, next++);
  }
}

// The grid has min(experts, choices) groups of blocks. Returns a group's expert, or a negative
// number if it has no work. With fewer choices than experts, each choice has a group, and the group
// of an expert's first sorted choice does all of that expert's work.
PF_DEVICE int expert_of_group(const Routing& a, int group) {
  if (a.experts <= a.choices()) return group;
  const int e = a.expert_of(group);
  return e >= 0 && a.sorted_row[group] == a.offsets[e] ? e : -1;
}

// The grid is [groups * strips]. Between chunks, a row's partial sums are kept in y.
template <class T, int kRows>
__global__ void __launch_bounds__(kMaxStripThreads, 1)
    expert_rows(const ExpertLinear product, int strips) {
  begin_kernel();
  const Routing& routing = product.routing;
  const int expert = expert_of_group(routing, blockIdx.x / strips);
  if (expert < 0) return;
  const int begin = routing.offsets[expert], end = routing.offsets[expert + 1];
  if (begin == end) return;

  const Linear a = product.linear_of(expert);
  const Matrix& w = a.weight;
  Strip<T, kRows, kShallow<T>, true> strip(blockIdx.x % strips);
  for (int chunk = 0; chunk < w.in; chunk += strip.chunk_size()) {
    strip.load(w, chunk);
    for (int first = begin; first < end; first += kRows) {
      const auto inputs_at = [&](int k) {
        InputColumn<kRows> inputs;
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          // Rows past the end repeat the last row, and their sums are dropped.
          const int row = min(first + r, end - 1);
          inputs.x[r] = k < w.in ? a.x[product.gathers ? routing.source_row[row] : row][k] : 0;
        }
        return inputs;
      };
      float sums[kRows * kPackColumns<T>] = {};
      strip.accumulate(chunk, inputs_at, sums);
      Output output;
      if (strip.has_output(w, end - first)) {
        output.load(a, first + strip.out_row(), strip.out_column());
      }
      float sum = strip.reduce(sums, output.y);
      if (output.y) {
        if (chunk > 0) sum += *output.y;
        if (chunk + strip.chunk_size() < w.in) {
          *output.y = sum;
        } else {
          output.store(a, sum);
        }
      }
      __syncthreads();  // The next rows are staged where these sums lie.
    }
  }
}

template <class T, int kRows>
void launch_expert_rows(const ExpertLinear& a, Launcher& launcher) {
  using Block = Strip<T, kRows, kShallow<T>, true>;
  const Matrix& w = a.linear.weight;
  const int groups = std::min(a.routing.experts, a.routing.choices());
  const int strips = ceil_div(w.out, Block::kColumns), threads = Block::threads(w);
  launcher.launch(expert_rows<T, kRows>, groups * strips, threads, Block::shared_bytes(threads), a,
                  strips);
}

__global__ void mix_rows(const MixExperts a) {
  begin_kernel();
  a.apply(blockIdx.x, thread_index(), thread_count());
}

}  // namespace

void limit_capacity(const LimitCapacity& a, Launcher& launcher) {
  const int threads = threads_for(a.experts);
  launcher.launch(admit_rows, ceil_div(a.experts, threads), threads, 0, a);
}

void sort_by_expert(const Routing& a, Launcher& launcher) {
  launcher.launch(sort_choices, a.experts, kWarp, 0, a);
}

void expert_linear(const ExpertLinear& a, Launcher& launcher) {
  with_element_type(a.linear.weight, [&](auto type) {
    using T = decltype(type);
    (a.routing.rows == 1 ? launch_expert_rows<T, 1> : launch_expert_rows<T, 4>)(a, launcher);
  });
}

void mix_experts(const MixExperts& a, Launcher& launcher) {
  launcher.launch(mix_rows, a.routing.rows, threads_for(a.width, kMaxThreads), 0, a);
}

}  // namespace pf::cuda
