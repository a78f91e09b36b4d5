// Beam search abandons most of the cache slots that it writes. Reusing them keeps most pages of a
// cache untouched.
#pragma once

#include "core/model/stack.h"
#include "core/search/search.h"

namespace pf {

// The search must be in host memory. Its caches hold (beam, position) in slot position * beams +
// beam, so an ancestor outside [0, beams) can point any position at any slot.
class SlotRecycler {
 public:
  // Rings are not recycled, and need the true ancestry. If there are any, `writers` is room for one
  // number a slot, which lasts as long as the caches.
  explicit SlotRecycler(int32_t* writers) : writers_(writers) {}

  // Stores each token of the pass in the lowest slot that is in no scheduled beam's history.
  void assign(const Search& s, Pass& pass);

 private:
  void trace_writers(const Search& s, Pass& pass);

  int32_t* const writers_;  // The beam that wrote each slot, other than a prompt's.
  std::vector<bool> needed_;
  std::vector<int32_t> sequence_, position_, ring_ancestry_;
};

}  // namespace pf
