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
  // Stores each token of the pass in the lowest slot that is in no scheduled beam's history.
  void assign(const Search& s, Pass& pass);

 private:
  std::vector<bool> needed_;
  std::vector<int32_t> sequence_, position_;
};

}  // namespace pf
