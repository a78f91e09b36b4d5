// Ends work early: for the program, through the check that it gave to pf_set_interrupt_check, or
// for a running batch that has no more use for the pass.
#pragma once

#include <atomic>
#include <utility>

#include "core/base/error.h"

namespace pf {

inline std::atomic<pf_interrupt_check> interrupt_check{nullptr};

class Interrupter {
 public:
  virtual bool interrupts() = 0;

 protected:
  ~Interrupter() = default;
};

inline thread_local Interrupter* current_interrupter = nullptr;

// Gives this thread an interrupter, or none, while it lives.
class InterruptScope {
 public:
  explicit InterruptScope(Interrupter* own) : outer_(std::exchange(current_interrupter, own)) {}
  InterruptScope(const InterruptScope&) = delete;
  ~InterruptScope() { current_interrupter = outer_; }

 private:
  Interrupter* const outer_;
};

// Only the thread that made the call may ask.
inline bool is_interrupted() {
  const pf_interrupt_check check = interrupt_check.load(std::memory_order_relaxed);
  return (check && check()) || (current_interrupter && current_interrupter->interrupts());
}

[[noreturn]] inline void fail_interrupted() { fail(PF_INTERRUPTED, "the call was interrupted"); }

}  // namespace pf
