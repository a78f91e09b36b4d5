// Reads and checks everything that a generation is given, before any work is done.
#pragma once

#include "core/entries.h"
#include "core/model.h"

namespace pf {

// The sources, packed without padding; or the caller's encoder output, padded.
struct Sources {
  int width;                                 // Of the caller's padded batch.
  std::vector<int32_t> start, length;        // Per sentence.
  std::vector<int32_t> tokens;               // Per row; empty if `memory` is given.
  std::vector<int32_t> first_row, position;  // Per row.
  const Tensor* memory = nullptr;

  int sentences() const { return static_cast<int>(start.size()); }
  int rows() const { return static_cast<int>(position.size()); }
};

struct GenerationRequest {
  Sources sources;
  SearchOptions options;
  int returned;                                         // Hypotheses per sentence in the result.
  std::vector<int32_t> end_ids, bad_words, stop_words;  // As Words.
  std::vector<int32_t> prefix;                          // [sentences, prefix_width]
  int prefix_width = 0;
  std::vector<Sentence> sentences;
  int slice_ms;         // Pause after about this long; -1 for never.
  const Tensor* state;  // Of a paused generation, or null.
};

GenerationRequest read_generation_request(const Job& job, const std::vector<Stack>& stacks);

}  // namespace pf
