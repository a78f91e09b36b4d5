// The attention kernel: how rows, heads and keys are divided among threads. Queries that read the
// same keys (a group of heads, a prompt's tokens, a sentence's beams) share each read of them.
//
// A query's softmax is taken in segments of its keys, and their results are merged in the order of
// the keys. Segments are fixed by position, so it does not change a bit whether one thread computes
// them all or several share them.
#include <algorithm>
#include <vector>

#include "cpu/attend_segment.h"
#include "cpu/thread_pool.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu::PF_ISA {
namespace {

// Up to this many queries for each key, the time goes into reading the cache.
constexpr int kFewQueries = 24;

// The most rows of an item. With 400 queries, reading a segment takes a thirtieth of the time. But
// each thread needs some items, and more where a prompt's rows differ much in their keys.
int longest_run(const Attend& a, Range keys, int threads) {
  const int group = a.heads / a.cache.heads;
  const int items = threads * (keys.size() >= int64_t{4} * a.rows ? 3 : 6);
  const int64_t queries = ceil_div(int64_t{a.rows} * a.heads, items);
  return ceil_div(std::clamp<int64_t>(queries, 48, 400), group);
}

// Returns the starts of the runs of rows whose first key is the same, and the number of rows.
std::vector<int> runs_of_rows(const Attend& a, int longest) {
  const auto root = [&](int row) { return a.visible.slots.find(a.visible.sequence[row], 0); };
  std::vector<int> starts;
  for (int first = 0, end = 0; first < a.rows; first = end) {
    while (end < a.rows && root(end) == root(first)) ++end;
    const Tiling parts(end - first, longest);
    for (int part = 0; part < parts.tiles; first += parts.rows(part++)) starts.push_back(first);
  }
  starts.push_back(a.rows);
  return starts;
}

bool share_segment(const VisibleKeys& visible, int row, int other, int origin) {
  if (visible.sequence[row] == visible.sequence[other]) return true;
  if (visible.count[row] != visible.count[other]) return false;
  // Beams that part ways never meet again, so the last position decides soonest.
  for (int j = std::min(visible.count[row], origin + kSegment) - 1; j >= origin; --j) {
    if (visible.slots.find(visible.sequence[row], j) !=
        visible.slots.find(visible.sequence[other], j))
      return false;
  }
  return true;
}

Range segments_of(Range keys) {
  return keys.empty() ? Range{0, 0} : Range{keys.begin / kSegment, ceil_div(keys.end, kSegment)};
}

template <class Body>
void for_each_query(Range rows, Range heads, Body body) {
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int head = heads.begin; head < heads.end; ++head) body(row, head);
  }
}

template <bool kRounds>
void attend_segments(const Attend& a, SegmentAttention<kRounds>& attention, Range rows,
                     Range cache_heads, Range segments, const Partials& partials) {
  for (int segment = segments.begin; segment < segments.end; ++segment) {
    const int origin = segment * kSegment;
    for (int first = rows.begin, end = first; first < rows.end; first = end) {
      while (end < rows.end && share_segment(a.visible, first, end, origin)) ++end;
      attention.attend({first, end}, cache_heads, origin, partials);
    }
  }
}

// How a call is divided. An item is a run of rows, some of the cache's heads, and either all
// segments or one. Threads get it by value, since each pointer to follow is a wait for another
// core.
template <bool kRounds>
struct Plan {
  Attend a;
  const int* starts;  // [runs + 1]
  int runs, width, capacity, heads_per_item, head_parts, segment_parts, first_segment;
  bool reads;   // The time goes into reading the cache.
  bool splits;  // Each segment has partials for all queries. Otherwise a thread has an item's.
  char* thread_memory;
  float* partial_memory;
  int64_t thread_bytes, partial_floats;

  Partials of_segment(int part) const {
    return {partial_memory + part * partial_floats, width, {0, a.rows}, {0, a.heads}};
  }

  void operator()(int item, int thread) const {
    const int size = a.cache.head_size, group = a.heads / a.cache.heads;
    // Items follow the rows, as those of the products before and after do, so most stay on one
    // core.
    const int run = item / (segment_parts * head_parts), head = item % head_parts * heads_per_item;
    const int part = item / head_parts % segment_parts, segment = first_segment + part;
    const Range rows = runs == 1 ? Range{0, a.rows} : Range{starts[run], starts[run + 1]};
    const Range cache_heads{head, std::min(head + heads_per_item, a.cache.heads)};
    const Range heads{cache_heads.begin * group, cache_heads.end * group};
    const Partials partials =
        splits ? of_segment(part)
               : Partials{partial_memory + thread * partial_floats, width, rows, heads};
    for_each_query(rows, heads, [&](int row, int h) {
      partials.at(row, h).total() = 0;
      for (int i = 0; reads && i < size; i += kLine / 4) {
        __builtin_prefetch(a.queries[row] + h * size + i);
        if (!splits) __builtin_prefetch(a.y[row] + h * size + i, 1);
      }
    });
    SegmentAttention<kRounds> attention(a, width, capacity, thread_memory + thread * thread_bytes);
    attend_segments(a, attention, rows, cache_heads,
                    splits ? Range{segment, segment + 1} : segments_of(visible_keys(a, rows)),
                    partials);
    if (splits) return;
    for_each_query(rows, heads,
                   [&](int row, int h) { partials.at(row, h).write(a.y[row] + h * size, size); });
  }

  void merge_segments(int head) const {
    for (int row = 0; row < a.rows; ++row) {
      const Partial whole = of_segment(0).at(row, head);
      for (int part = 1; part < segment_parts; ++part) whole.merge(of_segment(part).at(row, head));
      whole.write(a.y[row] + head * a.cache.head_size, a.cache.head_size);
    }
  }
};

template <bool kRounds>
void attend_all(const Attend& a, const Workspace& workspace) {
  Plan<kRounds> p{};
  p.a = a;
  p.width = round_up(a.cache.head_size, kLanes);
  const Range keys = visible_keys(a, {0, a.rows}), segments = segments_of(keys);
  // The work counts 4-fold: the cache comes from memory or another core, which is the larger cost.
  const int threads = workspace.threads_for(int64_t{4} * a.rows * a.heads * p.width * keys.size());
  const std::vector<int> starts = runs_of_rows(a, longest_run(a, keys, threads));
  p.starts = starts.data(), p.runs = starts.size() - 1;
  int longest = 0;
  for (int run = 0; run < p.runs; ++run) longest = std::max(longest, starts[run + 1] - starts[run]);

  // A slot's heads lie side by side, so where reading is the cost, they are the last to be divided.
  // One run's single segment is so little work that each thread takes its part in one item.
  const bool small = p.runs == 1 && segments.size() == 1;
  const int wanted = threads == 1 || small ? threads : 4 * threads, group = a.heads / a.cache.heads;
  p.reads = longest * group <= kFewQueries;
  p.splits = p.reads && p.runs < wanted && segments.size() > 1;
  p.first_segment = segments.begin, p.segment_parts = p.splits ? segments.size() : 1;
  const int64_t heads_per_item = int64_t{a.cache.heads} * p.runs * p.segment_parts / wanted;
  p.heads_per_item = p.reads ? std::clamp<int64_t>(heads_per_item, 1, a.cache.heads) : 1;
  p.head_parts = ceil_div(a.cache.heads, p.heads_per_item);

  const int64_t queries = p.splits ? int64_t{a.rows} * a.heads : longest * p.heads_per_item * group;
  p.partial_floats = round_up(queries * Partial::floats(p.width), 2 * kLine / 4);
  p.capacity = std::min(kSegment, round_up(keys.end, kPanel));
  p.thread_bytes = round_up(SegmentAttention<kRounds>::bytes(p.width, p.capacity), 2 * kLine);
  p.thread_memory = workspace.scratch(
      threads * p.thread_bytes + 4 * p.partial_floats * (p.splits ? p.segment_parts : threads));
  p.partial_memory = reinterpret_cast<float*>(p.thread_memory + threads * p.thread_bytes);

  parallel_for(threads, p.runs * p.segment_parts * p.head_parts, p);
  if (!p.splits) return;
  parallel_for(workspace.threads_for(queries * p.width * p.segment_parts), a.heads,
               [&](int head, int) { p.merge_segments(head); });
}

}  // namespace

void attend(const Attend& a, const Workspace& workspace) {
#ifdef PF_BFLOAT16_PRODUCTS
  if (a.rounds_inputs && workspace.bfloat16_products && a.cache.dtype == PF_BFLOAT16 &&
      a.cache.has_contiguous_heads() && a.cache.head_size % (2 * kLanes) == 0) {
    return attend_all<true>(a, workspace);
  }
#endif
  attend_all<false>(a, workspace);
}

}  // namespace pf::cpu::PF_ISA
