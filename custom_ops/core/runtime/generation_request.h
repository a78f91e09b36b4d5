// Reads and checks everything that a generation is given, before any work is done.
#pragma once

#include "core/cache/views.h"
#include "core/runtime/sources.h"
#include "core/search/search.h"

namespace pf {

struct GenerationRequest {
  Sources sources;
  SearchOptions options;
  std::vector<SentenceOptions> sentences;
  std::vector<int32_t> words;  // What every Words of the options points into, and the prefixes.
  std::vector<uint64_t> seeds;
  TokenTexts token_texts;
  int returned;  // Hypotheses per sentence in the result.

  Caches caches;                // The caller's, or none.
  std::vector<int32_t> cached;  // Per sentence: the prompt's tokens that they hold already.

  int slice_ms;                  // Pause after about this long; -1 for never.
  int pause_at_running;          // Pause once no more than this many sentences run.
  const Tensor* state;           // Of a paused generation, or null.
  std::vector<int32_t> restart;  // Its sentences that start anew.

  bool may_pause() const { return slice_ms >= 0 || pause_at_running > 0 || sources.seats > 0; }
};

GenerationRequest read_generation_request(const Job& job, const std::vector<Stack>& stacks);

}  // namespace pf
