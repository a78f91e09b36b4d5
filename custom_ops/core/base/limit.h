// The documented size limits of one call. Each has an environment variable, read at every call.
#pragma once

#include <string>

#include "core/base/error.h"

namespace pf {

class Limit {
 public:
  static Limit source();  // tokens of one row's source or prompt
  static Limit output();  // new tokens of one hypothesis
  static Limit beams();
  static Limit requests();  // those of one session that have not ended
  // All that one call or session allocates. By default a session leaves room for so many bytes of
  // weights, and for the rest of the program.
  static Limit megabytes(bool on_host, int64_t weight_bytes = 0);

  int value() const { return value_; }

  // Fails if `found` is over the limit. `parts` start the message: "the source has 9 tokens".
  template <class... Parts>
  void check(int64_t found, const Parts&... parts) const {
    if (found > value_) {
      fail(status_, parts..., "; the limit is ", value_, ", which ", variable_, " raises");
    }
  }

  friend std::string describe_limits();

 private:
  Limit(const char* variable, int fallback, pf_status status = PF_OVER_LIMIT);

  const char* variable_;
  int value_;
  pf_status status_;
};

// " VARIABLE=value" for each limit on the host.
std::string describe_limits();

// The variable's value, which must be an integer from `least` on, or `fallback` if it is unset or
// empty.
int size_from_environment(const char* variable, int fallback, int least = 1);

}  // namespace pf
