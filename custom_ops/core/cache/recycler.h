// Beam search abandons most of the cache entries that it writes. Here they are written again, so
// that few pages of a cache are ever touched.
#pragma once

#include "core/model/stack.h"
#include "core/search/search.h"

namespace pf {

// For a search in host memory, whose caches hold (beam, position) as entry position * beams + beam.
// An ancestry table reaches any entry from any position, by a ancestor outside [0, beams).
class SlotRecycler {
 public:
  // Gives each scheduled row of the pass the lowest entry that no row has among its ancestors.
  void assign(const Search& s, Pass& pass);

 private:
  std::vector<bool> needed_;
  std::vector<int32_t> sequence_, slot_;
};

}  // namespace pf
