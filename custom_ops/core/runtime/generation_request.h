// Reads and checks everything that a generation is given, before any work is done.
#pragma once

#include "core/cache/views.h"
#include "core/runtime/decoder_copy.h"
#include "core/runtime/sources.h"
#include "core/search/search.h"

namespace pf {

struct GenerationRequest {
  Sources sources;
  SearchOptions options;
  std::vector<SentenceOptions> sentences;
  std::vector<int32_t> words;  // Every Words in the options is a stretch of this list.
  std::vector<uint64_t> seeds;
  TokenTexts token_texts;
  bool finish_reasons;  // The result says why each hypothesis ended.
  bool check_only;      // The call returns the length limits and does no work.
  bool copy_decoder;    // But it makes the block for a later request's `decoder_copy`.

  // At most one of these drafts for a lone sequence.
  std::optional<DecoderCopy> decoder_copy;
  std::vector<Stack> draft_model;

  Caches caches;                // The caller's caches, or none.
  std::vector<int32_t> cached;  // Per sentence: the prompt's tokens that the caches hold already.

  int slice_ms;                  // Pause after about this long; -1 for never.
  int pause_at_running;          // Pause once no more than this many sentences run.
  const Tensor* state;           // The state of a paused generation, or null.
  std::vector<int32_t> restart;  // That generation's sentences that start anew.

  bool may_pause() const { return slice_ms >= 0 || pause_at_running > 0 || sources.capacity > 0; }
};

GenerationRequest read_generation_request(const Job& job, const std::vector<Stack>& stacks);

}  // namespace pf
