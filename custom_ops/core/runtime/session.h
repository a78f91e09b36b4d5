// A model with its running batch, which threads share. It has no thread of its own: one of the
// callers who wait for results drives the batch, and the others sleep.
#pragma once

#include <condition_variable>
#include <mutex>

#include "core/runtime/running_batch.h"

namespace pf {

class Session {
 public:
  Session(const pf_call& call, pf_release release);

  // paddle_fast.h describes these.
  int64_t add(const pf_call& call);
  int64_t wait(int64_t& request, int milliseconds, void* stream);
  void read(int64_t request, int32_t* words, int64_t count);
  void cancel(int64_t request, bool releases);
  std::string describe();

  // Waits until the request has any results, and takes them.
  std::vector<Output> take(int64_t request);
  int vocabulary() const { return stacks_.back().vocabulary(); }

  // Another thread may have been in a method when this process was forked.
  bool is_parents() const;

 private:
  using Lock = std::unique_lock<std::mutex>;

  // A request that has not been released.
  struct Mailbox {
    std::shared_ptr<Request> request;
    std::vector<int32_t> words{};
    bool has_ended = false, has_delivered = false;
    std::optional<Error> error{};
  };

  struct Waiter {
    int64_t request;
    Clock::time_point due;
    int64_t due_run;  // For a split model, whose ranks have no common clock.
    std::condition_variable woken{};
  };

  std::shared_ptr<Request> read_request(const pf_call& call) const;
  void require_own() const;
  void require_place(const Limit& limit) const;
  Mailbox& mailbox(int64_t request);
  bool is_ready(const Waiter& waiter) const;
  void serve(Lock& lock, Waiter& waiter, void* stream);
  template <class Work>
  void drive(Lock& lock, Work work);
  void publish();
  void stop_driving(Lock& lock);

  const unsigned forks_;
  Allocator allocator_;
  std::unique_ptr<Backend> weights_backend_;  // It owns the weights that had to be widened.
  std::vector<Stack> stacks_;
  PoolShape shape_;
  int64_t weight_bytes_ = 0;
  std::optional<RunningBatch> batch_;  // Only the driver may use it.

  std::mutex mutex_;  // It guards the rest, and is never held during a run.
  std::map<int64_t, Mailbox> mailboxes_;
  std::vector<std::shared_ptr<Request>> arrived_;
  std::deque<int64_t> ended_;  // Requests with Delivery::kWhole that no wait has returned yet.
  int unended_ = 0;            // The other requests of that kind.
  std::vector<Waiter*> waiters_;
  int64_t requests_ = 0;
  bool is_driven_ = false, needs_sweep_ = false;
  Statistics statistics_;
};

}  // namespace pf
