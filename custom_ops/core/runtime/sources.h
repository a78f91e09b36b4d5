// The inputs of a generation or a scoring: sources for an encoder, its output, or prompts.
#pragma once

#include "core/model/model.h"
#include "core/runtime/job.h"

namespace pf {

struct Sources {
  enum class Kind { kToEncode, kEncoded, kPrompts };

  Kind kind;
  int width;                    // The length of the caller's padded rows.
  std::vector<int32_t> length;  // Per sentence, without padding.
  // The unpadded tokens, end to end: ids, or indices into `floats` if it is set. Empty for
  // kEncoded. Sentence b starts at first_token[b].
  std::vector<int32_t> tokens, first_token;
  const Tensor* floats = nullptr;  // [B, width, *]: embeddings, or the encoder's output
  int32_t start_id = 0;            // The decoder's first input. Unused for kPrompts.
  int capacity = 0;  // Above 0, the cross-attention caches have so many slots for every sentence.

  struct Tokens {
    const int32_t* data;
    int size;
  };

  int sentences() const { return static_cast<int>(length.size()); }
  Tokens of(int b) const { return {tokens.data() + first_token[b], length[b]}; }

  // The tokens that the decoder has read when it generates its first one.
  Tokens prompt(int b) const { return kind == Kind::kPrompts ? of(b) : Tokens{&start_id, 1}; }

  // Sentence b's first slot in the cross-attention caches. b = sentences() gives the caches' size.
  int memory_start(int b) const {
    return kind == Kind::kPrompts ? 0 : capacity > 0 ? b * capacity : first_token[b];
  }
  int memory_length(int b) const { return kind == Kind::kPrompts ? 0 : length[b]; }
};

// Reads the request's inputs, and checks that the stacks have the parts that generation needs.
Sources read_sources(const Job& job, const std::vector<Stack>& stacks);

}  // namespace pf
