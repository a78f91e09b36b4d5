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
  const auto root = [&](int row) { return a.visible.ancestor(a.visible.sequence[row], 0); };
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
    if (visible.ancestor(visible.sequence[row], j) != visible.ancestor(visible.sequence[other], j))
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

void attend_segments(const Attend& a, SegmentAttention& attention, Range rows, Range cache_heads,
                     Range segments, const Partials& partials) {
  for (int segment = segments.begin; segment < segments.end; ++segment) {
    const int origin = segment * kSegment;
    for (int first = rows.begin, end = first; first < rows.end; first = end) {
      while (end < rows.end && share_segment(a.visible, first, end, origin)) ++end;
      if (attention.locate({first, end}, origin)) attention.attend(cache_heads, partials);
    }
  }
}

}  // namespace

void attend(const Attend& a, const Workspace& workspace) {
  const int size = a.cache.head_size, width = round_up(size, kLanes);
  const int group = a.heads / a.cache.heads;
  const Range keys = visible_keys(a, {0, a.rows}), segments = segments_of(keys);
  // The work counts 4-fold: the cache comes from memory or another core, which is the larger cost.
  const int threads = workspace.threads_for(int64_t{4} * a.rows * a.heads * width * keys.size());
  const std::vector<int> starts = runs_of_rows(a, longest_run(a, keys, threads));
  const int runs = starts.size() - 1;
  int longest = 0;
  for (int run = 0; run < runs; ++run) longest = std::max(longest, starts[run + 1] - starts[run]);

  // An item is a run of rows, some of the cache's heads, and either all segments or one. A slot's
  // heads lie side by side, so where reading is the cost, they are the last to be divided.
  const int wanted = threads == 1 ? 1 : 4 * threads;
  const bool reads = longest * group <= kFewQueries;
  const bool splits = reads && runs < wanted && segments.size() > 1;
  const int segment_parts = splits ? segments.size() : 1;
  const int heads_per_item =
      reads ? std::clamp<int64_t>(int64_t{a.cache.heads} * runs * segment_parts / wanted, 1,
                                  a.cache.heads)
            : 1;
  const int head_parts = ceil_div(a.cache.heads, heads_per_item);

  // When segments are split, each has partials for all queries. Otherwise a thread has an item's.
  const Partials largest{nullptr,
                         width,
                         {0, splits ? a.rows : longest},
                         {0, splits ? a.heads : heads_per_item * group}};
  const int64_t partial_floats = round_up<int64_t>(largest.floats(), 16);
  const int capacity = std::min(kSegment, round_up(keys.end, kPanel));
  const int64_t thread_bytes = round_up<int64_t>(SegmentAttention::bytes(width, capacity), kLine);
  char* memory = workspace.scratch(threads * thread_bytes +
                                   4 * partial_floats * (splits ? segment_parts : threads));
  float* partial_memory = reinterpret_cast<float*>(memory + threads * thread_bytes);
  const auto partials_of_segment = [&](int segment) {
    Partials partials = largest;
    partials.data = partial_memory + (segment - segments.begin) * partial_floats;
    return partials;
  };

  parallel_for(threads, runs * segment_parts * head_parts, [&](int item, int thread) {
    // A prompt's last rows cost most and come first, so that the threads finish together.
    const int run = reads ? item / (segment_parts * head_parts) : runs - 1 - item % runs;
    const int head = (reads ? item % head_parts : item / runs) * heads_per_item;
    const int segment = segments.begin + item / head_parts % segment_parts;
    const Range rows{starts[run], starts[run + 1]};
    const Range cache_heads{head, std::min(head + heads_per_item, a.cache.heads)};
    const Range heads{cache_heads.begin * group, cache_heads.end * group};
    const Partials partials =
        splits ? partials_of_segment(segment)
               : Partials{partial_memory + thread * partial_floats, width, rows, heads};
    for_each_query(rows, heads, [&](int row, int h) { partials.at(row, h).total() = 0; });
    SegmentAttention attention(a, width, capacity, memory + thread * thread_bytes);
    attend_segments(a, attention, rows, cache_heads,
                    splits ? Range{segment, segment + 1} : segments_of(visible_keys(a, rows)),
                    partials);
    if (splits) return;
    for_each_query(rows, heads,
                   [&](int row, int h) { partials.at(row, h).write(a.y[row] + h * size, size); });
  });
  if (!splits) return;

  const int64_t merged = int64_t{a.rows} * a.heads * width * segment_parts;
  parallel_for(workspace.threads_for(merged), a.heads, [&](int head, int) {
    for (int row = 0; row < a.rows; ++row) {
      const Partial whole = partials_of_segment(segments.begin).at(row, head);
      for (int segment = segments.begin + 1; segment < segments.end; ++segment) {
        whole.merge(partials_of_segment(segment).at(row, head));
      }
      whole.write(a.y[row] + head * size, size);
    }
  });
}

}  // namespace pf::cpu::PF_ISA
