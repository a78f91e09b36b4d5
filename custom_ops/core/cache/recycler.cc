#include "core/cache/recycler.h"

namespace pf {

void SlotRecycler::assign(const Search& s, Pass& pass) {
  const int beams = s.total_beams();
  needed_.assign(beams * (s.options.max_length - 1), false);
  for (int row = 0; row < pass.tokens; ++row) {
    const int32_t* ancestors = s.ancestry_of(s.rows.beam[row]);
    for (int at = 0; at < s.rows.position[row]; ++at) needed_[at * beams + ancestors[at]] = true;
  }
  sequence_.resize(pass.tokens);
  slot_.resize(pass.tokens);
  // There is room: no row needs more entries than it has positions.
  for (int row = 0, entry = 0; row < pass.tokens; ++row, ++entry) {
    while (needed_[entry]) ++entry;
    sequence_[row] = entry % beams;
    slot_[row] = entry / beams;
    const int position = s.rows.position[row];
    s.ancestry_of(s.rows.beam[row])[position] = entry - position * beams;
  }
  pass.stored_sequence = sequence_.data();
  pass.stored_slot = slot_.data();
}

}  // namespace pf
