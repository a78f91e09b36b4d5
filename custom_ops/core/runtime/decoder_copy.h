// A copy of a decoder whose large matrices have 4 bits, to draft for it. The copy's matrices lie
// in one block, which the caller keeps; all its other weights are the decoder's own.
#pragma once

#include "core/model/model.h"

namespace pf {

struct DecoderCopy {
  Stack stack;
  std::optional<Sketch> sketch;  // If there is one, it stands in for the stack's head.
};

// Makes the block, as the output of this number. It has one byte if there is nothing to copy.
void write_decoder_copy(Backend& backend, const Stack& decoder, int output);

// Only the block's size is checked. Whatever it holds can make drafts wrong, but no result.
DecoderCopy view_decoder_copy(const Stack& decoder, const Tensor& block);

}  // namespace pf
