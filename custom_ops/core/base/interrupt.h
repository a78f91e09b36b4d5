// Lets the program end a call early, through the check that it gave to pf_set_interrupt_check.
#pragma once

#include <atomic>

#include "core/base/error.h"

namespace pf {

inline std::atomic<pf_interrupt_check> interrupt_check{nullptr};

// Only the thread that made the call may ask.
inline bool is_interrupted() {
  const pf_interrupt_check check = interrupt_check.load(std::memory_order_relaxed);
  return check && check();
}

[[noreturn]] inline void fail_interrupted() { fail(PF_INTERRUPTED, "the call was interrupted"); }

}  // namespace pf
