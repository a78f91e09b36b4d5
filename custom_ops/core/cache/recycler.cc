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
    if (writers_) writers_[slot] = s.rows.beam[token];
  }
  pass.stored_sequence = sequence_.data();
  pass.stored_slot = position_.data();
  if (writers_) trace_writers(s, pass);
}

void SlotRecycler::trace_writers(const Search& s, Pass& pass) {
  const int beams = s.total_beams(), length = s.options.max_length;
  ring_ancestry_.resize(beams * length);
  for (int token = 0; token < pass.tokens; ++token) {
    const int beam = s.rows.beam[token];
    const int prefilled = s.sentence[beam / s.options.beams].prompt_length - 1;
    const int32_t* ancestors = s.ancestry_of(beam);
    for (int at = 0; at <= s.rows.slot[token]; ++at) {
      ring_ancestry_[beam * length + at] =
          at < prefilled ? ancestors[at] : writers_[at * beams + ancestors[at]];
    }
  }
  pass.ring_ancestry = ring_ancestry_.data();
}

}  // namespace pf
