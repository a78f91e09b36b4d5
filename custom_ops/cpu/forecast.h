// Every step reads the same matrices in the same order, so the last step tells which comes next.
#pragma once

#include <unordered_map>

#include "core/kernels/matrix.h"
#include "cpu/thread_pool.h"

namespace pf::cpu {

class WeightForecast {
 public:
  // Notes that `weight` is read now, and returns the panels that followed it last time.
  Upcoming after(const Matrix& weight) {
    if (!weight.packed) return {};
    const auto* second_panel = static_cast<const char*>(weight.columns(1, 0).data);
    if (last_) {
      *last_ = {
          .data = weight.data,
          .part_bytes = static_cast<uint32_t>(second_panel - static_cast<const char*>(weight.data)),
          .parts = ceil_div<uint32_t>(weight.out, kPanel)};
    }
    last_ = &successors_[weight.data];
    return *last_;
  }

 private:
  std::unordered_map<const void*, Upcoming> successors_;
  Upcoming* last_ = nullptr;
};

}  // namespace pf::cpu
