// What every entry point does around its work.
#pragma once

#include <cfenv>
#include <new>

#include "core/base/interrupt.h"

namespace pf {

// Restores the default floating-point mode for a call. Paddle Inference flushes subnormals on the
// calling thread, which would zero small float16 weights there but not on the workers.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
};

// Turns an exception into a status, and gives its text to `report`.
template <class Work, class Report>
pf_status catching(Work work, Report report) {
  const InterruptScope scope(nullptr);  // A signal handler may call from within a pass.
  try {
    work();
    return PF_OK;
  } catch (const Error& error) {
    report(error.what());
    return error.status;
  } catch (const std::bad_alloc&) {
    report("out of host memory");
    return PF_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    report(error.what());
    return PF_FAILED;
  }
}

}  // namespace pf
