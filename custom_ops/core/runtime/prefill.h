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

// Caches the tokens of prompt b, from cached[b] on, in sequence b * beams. A prompt's last token is
// left for the first decoding step, so no logits are computed here. If earlier tokens see that
// token, it is computed in both places.
void fill_from_prompts(Backend& backend, const Stack& decoder, const Sources& sources,
                       const std::vector<int32_t>& cached, int beams,
                       const std::vector<KeyValues>& caches);

// The most tokens of one prompt that fill_from_prompts puts in a pass.
int most_tokens_of_a_prompt(const Backend& backend, const Stack& decoder, const Sources& sources);

}  // namespace pf
