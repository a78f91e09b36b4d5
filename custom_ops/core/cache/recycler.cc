#include "core/cache/recycler.h"

namespace pf {

void SlotRecycler::assign(const Search& s, Pass& pass) {
  const int beams = s.total_beams();
  needed_.assign(beams * (s.options.max_length - 1), false);
  for (int token = 0; token < pass.tokens; ++token) {
    const int32_t* ancestors = s.ancestry_of(s.rows.beam[token]);
    for (int at = 0; at < s.rows.slot[token]; ++at) needed_[at * beams + ancestors[at]] = true;
  }
  sequence_.resize(pass.tokens);
  position_.resize(pass.tokens);
  // A free slot always exists, since no beam needs more slots than it has positions.
  for (int token = 0, slot = 0; token < pass.tokens; ++token, ++slot) {
    while (needed_[slot]) ++slot;
    sequence_[token] = slot % beams;
    position_[token] = slot / beams;
    const int position = s.rows.slot[token];
    s.ancestry_of(s.rows.beam[token])[position] = slot - position * beams;
  }
  pass.stored_sequence = sequence_.data();
  pass.stored_slot = position_.data();
}

}  // namespace pf
