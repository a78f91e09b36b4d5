#include "core/cache/recycle.h"

namespace pf {

void Recycler::assign(const Search& s, Pass& pass) {
  const int slots = s.slots();
  needed_.assign(slots * (s.options.max_tokens - 1), false);
  for (int row = 0; row < pass.rows; ++row) {
    const int32_t* holders = s.ancestry_of(s.rows.slot[row]);
    for (int at = 0; at < s.rows.position[row]; ++at) needed_[at * slots + holders[at]] = true;
  }
  sequence_.resize(pass.rows);
  place_.resize(pass.rows);
  // There is room: no row needs more entries than it has positions.
  for (int row = 0, entry = 0; row < pass.rows; ++row, ++entry) {
    while (needed_[entry]) ++entry;
    sequence_[row] = entry % slots;
    place_[row] = entry / slots;
    const int position = s.rows.position[row];
    s.ancestry_of(s.rows.slot[row])[position] = entry - position * slots;
  }
  pass.stored_sequence = sequence_.data();
  pass.stored_place = place_.data();
}

}  // namespace pf
