// Fills the decoder's caches before its first step: from the encoder, or from the prompts. The work
// goes in passes of a bounded number of tokens, so that the buffers stay small.
#pragma once

#include "core/cache/layouts.h"
#include "core/model/stack.h"
#include "core/runtime/sources.h"

namespace pf {

// Encodes the sources of the given sentences, and writes their cross-attention keys and values.
void fill_from_sources(Backend& backend, const std::vector<Stack>& stacks, const Sources& sources,
                       const std::vector<int32_t>& sentences, const std::vector<KeyValues>& caches);

// Caches the tokens of prompt b, from cached[b] on, in sequence b * beams. No logits are computed
// here: a prompt's last token belongs to the first decoding step. If earlier tokens see that token,
// it is computed in both places.
//
// Where a step may differ from the others, the last tokens come along as far as the last attention,
// which spares that step most of the weights. The result is then their hidden states there,
// [sentences, width], and otherwise has no data.
Rows fill_from_prompts(Backend& backend, const Stack& decoder, const Sources& sources,
                       const std::vector<int32_t>& cached, int beams,
                       const std::vector<KeyValues>& caches);

// The most tokens of one prompt that fill_from_prompts puts in a pass.
int most_tokens_of_a_prompt(const Backend& backend, const Stack& decoder, const Sources& sources);

}  // namespace pf
