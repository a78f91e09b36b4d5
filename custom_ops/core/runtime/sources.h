// What a generation or a scoring starts from.
#pragma once

#include "core/model/model.h"
#include "core/runtime/job.h"

namespace pf {

struct Sources {
  enum class Kind { kToEncode, kEncoded, kPrompts };

  Kind kind;
  int width;                    // Of the caller's padded batch.
  std::vector<int32_t> length;  // Per sentence, without padding.
  // The kept tokens, end to end: ids or, with `floats`, the numbers of its rows. Not for kEncoded.
  std::vector<int32_t> tokens, first_token;
  const Tensor* floats = nullptr;  // [B, width, *]: embeddings, or the encoder's output
  int32_t start_id = 0;            // Not for kPrompts.
  int capacity = 0;  // Above 0, the cross-attention caches have so many slots for every sentence.

  struct Tokens {
    const int32_t* data;
    int size;
  };

  int sentences() const { return static_cast<int>(length.size()); }
  Tokens of(int b) const { return {tokens.data() + first_token[b], length[b]}; }

  // What the decoder has read when it makes its first token.
  Tokens prompt(int b) const { return kind == Kind::kPrompts ? of(b) : Tokens{&start_id, 1}; }

  // Where sentence b's keys start in the cross-attention caches; for b = B, their size.
  int memory_start(int b) const {
    return kind == Kind::kPrompts ? 0 : capacity > 0 ? b * capacity : first_token[b];
  }
  int memory_length(int b) const { return kind == Kind::kPrompts ? 0 : length[b]; }
};

// Also checks that the stacks can generate.
Sources read_sources(const Job& job, const std::vector<Stack>& stacks);

}  // namespace pf
