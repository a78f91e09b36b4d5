// The contracts of the mixture-of-experts kernels, under the conventions of kernels.h.
#pragma once

#include "core/kernels/kernels.h"

namespace pf {

// Each row has chosen `chosen` of the experts. The kernel sort_by_expert gives each valid choice a
// "sorted row", so that an expert's rows are contiguous, in any order. It fills the last 3 arrays.
struct Routing {
  int rows, experts, chosen;
  const int32_t* expert;  // [rows, chosen]
  const float* logit;     // [rows, chosen]
  int32_t* offsets;     // [experts + 1]: expert e has the sorted rows [offsets[e], offsets[e + 1])
  int32_t* sorted_row;  // [rows, chosen]: the sorted row of each valid choice
  int32_t* source_row;  // [rows * chosen]: the row that each sorted row came from

  PF_SHARED int choices() const { return rows * chosen; }

  // Returns a negative number for an invalid choice: a router that saw NaN lists no valid expert,
  // and LimitCapacity drops choices.
  PF_SHARED int expert_of(int choice) const {
    const int e = expert[choice];
    return e < experts && logit[choice] != -INFINITY ? e : -1;
  }
  PF_SHARED void place(int choice, int sorted) const {
    sorted_row[choice] = sorted;
    source_row[sorted] = choice / chosen;
  }
};

// Multiplies each sorted row by its expert's weights, as a Linear with kStore and no norm. An
// expert's weights are read once for all its rows, and not at all if it has none. Expert e's
// columns start at panel e * ceil(out / 64) of a packed matrix, and its bias at e * out.
struct ExpertLinear {
  Linear linear;  // Holds expert 0's weights. y is indexed by sorted row.
  Routing routing;
  bool gathers = false;  // If so, x is indexed by source row, and otherwise by sorted row.

  PF_SHARED Linear linear_of(int e) const {
    Linear own = linear;
    const int out = linear.weight.out;
    own.weight = linear.weight.columns(e * ceil_div(out, kPanel), out);
    if (own.bias) own.bias += int64_t{e} * out;
    return own;
  }
};

// y[r] (= or +=) the sum of the results of row r's choices, in their order, each times its
// probability e^(logit - log_sum_exp[r]). An invalid choice has a result of zeros, so a router's
// NaN still reaches y through the probability.
struct MixExperts {
  Rows results, y;  // `results` is indexed by sorted row.
  int width;
  Routing routing;
  const float* log_sum_exp;  // [rows]
  Combine combine;

  // Computes the part of one row that falls to `lane`, one of `lanes` cooperating threads.
  PF_SHARED void apply(int row, int lane, int lanes) const {
    float* to = y[row];
    for (int i = 0; i < routing.chosen; ++i) {
      const int choice = row * routing.chosen + i;
      const float probability = expf(routing.logit[choice] - log_sum_exp[row]);
      const float* from =
          routing.expert_of(choice) < 0 ? nullptr : results[routing.sorted_row[choice]];
      const bool adds = i > 0 || combine == Combine::kAdd;
      for (int c = lane; c < width; c += lanes) {
        const float value = (from ? from[c] : 0) * probability;
        to[c] = adds ? to[c] + value : value;
      }
    }
  }
};

// Consecutive rows form a queue, which starts where queue_position is 0 and may continue in the
// next call. Each expert admits the first `capacity` rows of a queue that choose it. Later choices
// get a logit of -infinity, and so a probability of zero.
struct LimitCapacity {
  int rows, experts, chosen, capacity;
  const int32_t* queue_position;  // [rows]
  const int32_t* expert;          // [rows, chosen]
  float* logit;                   // [rows, chosen]
  int32_t* taken;  // [experts]: the last queue's counts, kept for a call that continues it

  PF_SHARED void admit(int e) const {
    int count = queue_position[0] > 0 ? taken[e] : 0;
    for (int64_t row = 0; row < rows; ++row) {
      if (queue_position[row] == 0) count = 0;
      for (int64_t at = row * chosen; at < (row + 1) * chosen; ++at) {
        if (expert[at] == e && ++count > capacity) logit[at] = -INFINITY;
      }
    }
    taken[e] = count;
  }
};

}  // namespace pf
