#include "core/runtime/scheduler.h"

#include <algorithm>
#include <numeric>

namespace pf {

// If rows must take turns, the longest come first: a lack of memory shows at once, and the last
// live rows end soonest.
RowQueue::RowQueue(const std::vector<int32_t>& tokens, int beams_per_row, Bounds bounds)
    : tokens_(tokens), beams_(beams_per_row), bounds_(bounds), waiting_(tokens.size()) {
  std::iota(waiting_.begin(), waiting_.end(), 0);
  if (int64_t{beams_} * int64_t(tokens.size()) <= bounds.beams && bounds.tokens == INT_MAX) return;
  std::stable_sort(waiting_.begin(), waiting_.end(),
                   [&](int a, int b) { return tokens[a] > tokens[b]; });
}

bool RowQueue::is_full() const {
  return live_ > 0 && (int64_t{live_ + 1} * beams_ > bounds_.beams ||
                       live_tokens_ + tokens_[next_row()] > bounds_.tokens);
}

bool RowQueue::wants_room() const {
  return !paused_ && !waiting_.empty() && live_ <= refill_at_ && !is_full();
}

void Scheduler::remove(RowQueue& queue) {
  queues_.erase(std::find(queues_.begin(), queues_.end(), &queue));
  stalled_ = false;
}

void Scheduler::pause(RowQueue& queue, bool paused) {
  if (paused && !queue.paused_) stalled_ = false;
  queue.paused_ = paused;
}

int64_t Scheduler::running_beams() const {
  int64_t beams = 0;
  for (const RowQueue* queue : queues_)
    beams += int64_t{queue->live_} * queue->beams_ * !queue->paused_;
  return beams;
}

RowQueue* Scheduler::next() const {
  const auto live_beams = [](const RowQueue* queue) {
    return int64_t{queue->live_} * queue->beams_;
  };
  RowQueue* chosen = nullptr;
  for (RowQueue* queue : queues_) {
    if (queue->wants_room() && (!chosen || live_beams(queue) < live_beams(chosen))) chosen = queue;
  }
  if (!chosen) return nullptr;
  const int64_t running = running_beams();
  return running == 0 || (!stalled_ && running + chosen->beams_ <= most_beams_) ? chosen : nullptr;
}

// A full queue goes on once a quarter of its rows have finished, so the encoder has rows to batch.
void Scheduler::started(RowQueue& queue) {
  queue.live_tokens_ += queue.tokens_[queue.next_row()];
  ++queue.live_;
  queue.waiting_.pop_front();
  const bool full = !queue.waiting_.empty() && queue.is_full();
  queue.refill_at_ = full ? int64_t{queue.live_} * 3 / 4 : INT_MAX;
}

void Scheduler::finished(RowQueue& queue, int row) {
  queue.live_tokens_ -= queue.tokens_[row];
  --queue.live_;
  stalled_ = false;
}

void Scheduler::preempted(RowQueue& queue, int row) {
  finished(queue, row);
  queue.waiting_.push_front(row);
}

}  // namespace pf
