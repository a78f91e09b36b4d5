// Decides which waiting row starts next. It knows only counts: no model, and no memory.
#pragma once

#include <climits>
#include <cstdint>
#include <deque>
#include <vector>

namespace pf {

// One request's rows that wait or are live.
class RowQueue {
 public:
  struct Bounds {
    int beams = INT_MAX, tokens = INT_MAX;  // Of the live rows together. One row is always allowed.
  };

  // `tokens` has the length of each row's source or prompt.
  RowQueue(const std::vector<int32_t>& tokens, int beams_per_row, Bounds bounds);

  int next_row() const { return waiting_.front(); }
  bool is_finished() const { return waiting_.empty() && live_ == 0; }

  // Nobody reads its tokens, so it takes no step and starts no row.
  bool is_paused() const { return paused_; }

 private:
  friend class Scheduler;
  bool wants_room() const;
  bool is_full() const;

  const std::vector<int32_t>& tokens_;
  const int beams_;
  const Bounds bounds_;
  std::deque<int> waiting_;
  bool paused_ = false;
  int live_ = 0;
  int64_t live_tokens_ = 0;
  int refill_at_ = INT_MAX;  // No row starts while more than so many are live.
};

class Scheduler {
 public:
  explicit Scheduler(int most_beams) : most_beams_(most_beams) {}

  void add(RowQueue& queue) { queues_.push_back(&queue); }
  void remove(RowQueue& queue);
  void pause(RowQueue& queue, bool paused);

  // The queue whose next row may start now, or null. It is the one with the fewest live beams, and
  // the oldest of those, so a large batch keeps no other caller out.
  RowQueue* next() const;

  void started(RowQueue& queue);
  void finished(RowQueue& queue, int row);
  // The row gave its memory back. It will be its queue's next.
  void preempted(RowQueue& queue, int row);

  // Memory is short, so nothing starts until a row or a request has ended or paused, or none runs.
  void stall() { stalled_ = true; }
  int64_t running_beams() const;

 private:
  const int most_beams_;
  std::vector<RowQueue*> queues_;  // The oldest first.
  bool stalled_ = false;
};

}  // namespace pf
