#include "core/base/limit.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "core/base/cgroup.h"
#include "core/base/record.h"

namespace pf {

int size_from_environment(const char* variable, int fallback, int least) {
  const char* text = std::getenv(variable);
  if (!text || !*text) return fallback;
  const std::string line = std::string("environment ") + variable + "=" + text;
  return Record(line).integer(variable, least, kMaxSize);
}

Limit::Limit(const char* variable, int fallback, pf_status status)
    : variable_(variable), value_(size_from_environment(variable, fallback)), status_(status) {}

// Attention is quadratic: at this length t5-small's encoder alone is 13 TFLOP.
Limit Limit::source() { return {"PADDLE_FAST_MAX_SOURCE", 32768}; }
Limit Limit::output() { return {"PADDLE_FAST_MAX_OUTPUT", 32768}; }

// A step reserves room for beams x beams candidates.
Limit Limit::beams() { return {"PADDLE_FAST_MAX_BEAMS", 1024}; }

Limit Limit::requests() { return {"PADDLE_FAST_MAX_REQUESTS", 1024, PF_BUSY}; }

// Linux grants more memory than it has, and then kills the process that uses it, so the host needs
// a limit. A GPU needs none: its allocator refuses what does not fit.
Limit Limit::megabytes(bool on_host, int64_t weight_bytes) {
  static const int64_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  int64_t bytes = std::min(installed, cgroup_limits().bytes);
  if (weight_bytes > 0) bytes = std::max(bytes / 8 * 7 - weight_bytes, bytes / 8);
  const int allowed = bytes / 1000000;
  return {"PADDLE_FAST_MAX_MEGABYTES", on_host ? allowed : kMaxSize, PF_OUT_OF_MEMORY};
}

std::string describe_limits() {
  std::string text;
  for (const Limit& limit : {Limit::source(), Limit::output(), Limit::beams(), Limit::requests(),
                             Limit::megabytes(true)}) {
    text += std::string(" ") + limit.variable_ + "=" + std::to_string(limit.value_);
  }
  return text;
}

}  // namespace pf
