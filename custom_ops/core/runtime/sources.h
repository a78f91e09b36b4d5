// The inputs of a generation or a scoring: sources for an encoder, its output, or prompts.
#pragma once

#include <algorithm>

#include "core/model/model.h"
#include "core/runtime/job.h"
#include "core/search/place.h"

namespace pf {

struct Sources {
  enum class Kind { kToEncode, kEncoded, kPrompts };

  Kind kind;
  int width;                    // The length of the caller's padded rows.
  std::vector<int32_t> length;  // Per sentence, without padding.
  // The unpadded tokens, end to end. Sentence b starts at first_token[b]. The ids that follow the
  // embedding's vocabulary stand for the rows of `floats`. Empty for kEncoded.
  std::vector<int32_t> tokens, first_token;
  std::vector<Place> places;  // One for each of `tokens`.
  // Per prompt: how many of its first tokens all see each other, and the position after it.
  std::vector<int32_t> bidirectional, next_position;
  std::optional<Tensor> floats;    // [B, width, *]: embeddings, or the encoder's output
  std::vector<int32_t> start_ids;  // Per sentence: the decoder's first input. Empty for kPrompts.

  struct Tokens {
    const int32_t* data;
    int size;
  };

  int sentences() const { return static_cast<int>(length.size()); }
  Tokens of(int b) const { return {tokens.data() + first_token[b], length[b]}; }

  // The tokens that the decoder has read when it generates its first one.
  Tokens prompt(int b) const { return kind == Kind::kPrompts ? of(b) : Tokens{&start_ids[b], 1}; }
  bool has_embedded_prompts() const { return kind == Kind::kPrompts && floats; }

  Continuation continuation(int b) const {
    if (kind != Kind::kPrompts) return {};
    return {places[first_token[b + 1] - 1], next_position[b]};
  }
  // The place of the decoder's token t, in the prompt or after it, and how many tokens it sees.
  Place place(int b, int t) const {
    const int step = t - (prompt(b).size - 1);
    return step < 0 ? places[first_token[b] + t] : continuation(b).at(step);
  }
  int visible(int b, int t) const { return std::max(t + 1, bidirectional[b]); }
  // The size of the run of tokens that see each other and start with token t, or 0 within one.
  int starts_block(int b, int t) const {
    return t > 0 && t < bidirectional[b] ? 0 : visible(b, t) - t;
  }

  // Whether the keys of the prompt and of what follows depend only on the ids up to them.
  bool is_plain_prompt(int b) const {
    if (kind != Kind::kPrompts || floats || bidirectional[b] > 0) return false;
    for (int t = 0; t < length[b]; ++t) {
      const Place& p = places[first_token[b] + t];
      if (p.position != t || p.height_offset || p.width_offset || p.type) return false;
    }
    return true;
  }

  // The floats, or null.
  const float* as_float32(Backend& backend) const {
    return floats ? backend.as_float32("the source", *floats) : nullptr;
  }

  // Sentence b's first slot in packed cross-attention caches. b = sentences() gives their size.
  int memory_start(int b) const { return kind == Kind::kPrompts ? 0 : first_token[b]; }
  int memory_length(int b) const { return kind == Kind::kPrompts ? 0 : length[b]; }
};

// Checks that the stacks have the parts that generation needs, and tells what they start from.
Sources::Kind kind_of_sources(const std::vector<Stack>& stacks);

Sources read_sources(const Job& job, const std::vector<Stack>& stacks);

}  // namespace pf
