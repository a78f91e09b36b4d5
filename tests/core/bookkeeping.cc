// The scheduler and the pool's accounts, without a model. test_bookkeeping.py builds and runs this.
#include <cstdio>
#include <numeric>
#include <set>

#include "core/cache/row_cache.h"
#include "core/runtime/scheduler.h"

namespace {

using namespace pf;
using Numbers = std::vector<int32_t>;

int failures = 0;
#define EXPECT(condition) \
  ((condition) || (++failures, std::printf("%d: %s\n", __LINE__, #condition)))

// Starts rows until none may, and returns them.
Numbers start_all(Scheduler& scheduler) {
  Numbers rows;
  while (RowQueue* queue = scheduler.next()) {
    rows.push_back(queue->next_row());
    scheduler.started(*queue);
  }
  return rows;
}

void rows_take_turns_longest_first() {
  const Numbers lengths{1, 5, 3, 9, 2, 4, 8, 7, 6, 0};
  RowQueue queue(lengths, 2, {.beams = 16});
  Scheduler scheduler(100);
  scheduler.add(queue);
  EXPECT(start_all(scheduler) == Numbers({3, 6, 7, 8, 1, 5, 2, 4}));
  scheduler.finished(queue, 3);
  EXPECT(start_all(scheduler).empty());
  scheduler.finished(queue, 6);
  EXPECT(start_all(scheduler) == Numbers({0, 9}));
}

void a_large_batch_keeps_nobody_out() {
  const Numbers many(50, 1), one(1, 1);
  RowQueue large(many, 1, {}), small(one, 1, {}), wide(one, 9, {});
  Scheduler scheduler(4);
  scheduler.add(large);
  EXPECT(start_all(scheduler).size() == 4);
  scheduler.add(small);
  EXPECT(!scheduler.next());
  scheduler.finished(large, 0);
  EXPECT(scheduler.next() == &small);
  scheduler.remove(small);
  scheduler.add(wide);
  EXPECT(!scheduler.next());
  scheduler.pause(large, true);
  EXPECT(scheduler.next() == &wide);
}

void nothing_starts_while_memory_is_short() {
  const Numbers lengths(3, 1);
  RowQueue queue(lengths, 1, {});
  Scheduler scheduler(100);
  scheduler.add(queue);
  start_all(scheduler);
  scheduler.preempted(queue, 2);
  scheduler.stall();
  EXPECT(!scheduler.next());
  scheduler.finished(queue, 0);
  EXPECT(start_all(scheduler) == Numbers({2}));
}

Numbers tokens(int pages, int first) {
  Numbers made(pages * kPageSlots + 1);
  std::iota(made.begin(), made.end(), first);
  return made;
}

// A slot has 100 bytes in the full part, and 1,000 in the sliding one.
struct Pool {
  explicit Pool(int window = 0) : pool(allocator, {{100, window ? 1000 : 0, 0}, 4, window}) {
    pool.bound_prefixes(1 << 20);
  }

  // Returns how many of the tokens had to be read.
  int read(const Numbers& prompt, Worth worth) {
    RowCache row(pool);
    row.start(prompt, true, worth, worth == kLasting);
    const int first = row.first_unread();
    row.promise(first, row.to_read());
    pool.settle(true);
    return row.to_read() - first;
  }

  const pf_call call = [] {
    pf_call on_host{};
    on_host.device = PF_CPU;
    return on_host;
  }();
  Allocator allocator{call};
  KvPool pool;
};

void a_prefix_is_forgotten_from_its_end() {
  Pool p;
  EXPECT(p.read(tokens(5, 0), kRecent) == 5 * kPageSlots);
  p.read(tokens(2, 100), kSpare);
  p.read(tokens(2, 200), kSpare);
  EXPECT(p.allocator.used() == 6 * kPageSlots * 100);
  EXPECT(p.read(tokens(5, 0), kLasting) == 2 * kPageSlots);
  p.read(tokens(5, 300), kSpare);
  EXPECT(p.read(tokens(5, 0), kLasting) == 0);
  p.pool.bound_prefixes(kPageSlots * 100);
  p.pool.trim(0);
  EXPECT(p.allocator.used() == kPageSlots * 100 && p.pool.held_pages() == 0);
}

void a_broken_promise_is_made_again() {
  Pool p;
  RowCache leader(p.pool), follower(p.pool);
  leader.start(tokens(3, 0), true, kSpare, false);
  follower.start(tokens(3, 0), true, kSpare, false);
  leader.promise(0, 11);
  EXPECT(follower.first_unread() == 11 && follower.slot_of(10) == leader.slot_of(10));
  EXPECT(follower.slot_of(3 * kPageSlots) != leader.slot_of(3 * kPageSlots));
  p.pool.settle(false);
  EXPECT(follower.first_unread() == 0);
}

void beams_get_only_slots_that_nobody_needs() {
  Pool p;
  RowCache row(p.pool);
  row.start({7, 8, 9}, false, kSpare, false);
  Numbers needed{row.slot_of(0), row.slot_of(1), row.slot_of(2)};
  for (int position = 3; position < 40; ++position) {
    const Numbers slots = row.recycle(needed, 4, position);
    std::set<int32_t> all(needed.begin(), needed.end());
    all.insert(slots.begin(), slots.end());
    EXPECT(all.size() == needed.size() + 4);
    needed.push_back(slots[position % 4]);
  }
  EXPECT(p.pool.held_pages() == ceil_div(43, kPageSlots));
}

void a_window_bounds_the_sliding_part() {
  Pool p(2 * kPageSlots);
  RowCache row(p.pool);
  row.start({7}, false, kSpare, false);
  for (int position = 0; position < 50 * kPageSlots; ++position) {
    row.slide_to(position);
    row.extend(position, position + 1);
    const int oldest_seen = std::max(position - 2 * kPageSlots + 1, 0);
    EXPECT(p.pool.has_sliding(row.slot_of(oldest_seen) / kPageSlots));
  }
  EXPECT(p.allocator.used() == kPageSlots * (50 * 100 + 2 * 1000));
}

}  // namespace

int main() {
  rows_take_turns_longest_first();
  a_large_batch_keeps_nobody_out();
  nothing_starts_while_memory_is_short();
  a_prefix_is_forgotten_from_its_end();
  a_broken_promise_is_made_again();
  beams_get_only_slots_that_nobody_needs();
  a_window_bounds_the_sliding_part();
  return failures > 0;
}
