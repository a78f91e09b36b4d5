// The transformer stack. Tokens are packed without padding, so an encoder, a prompt and a decoding
// step are the same code with other spans.
#pragma once

#include "core/model.h"

namespace pf {

// The tokens of one pass.
struct Pass {
  int rows = 0;
  const int32_t* position = nullptr;  // [rows]
  Span self, memory;
  // One for each attention of the stack, or none at all: then self-attention reads the keys of this
  // pass, and self.sequence holds the first row of each row's sequence.
  std::vector<KeyValues> caches;
};

// A stack and the buffers for up to `max_rows` tokens.
class StackRunner {
 public:
  StackRunner(Backend& backend, const Stack& stack, int max_rows);

  // The residual stream: the input and the output of run().
  Rows hidden() const { return hidden_; }

  void embed(const int32_t* tokens, const Pass& pass);
  void run(const Pass& pass);
  void finish(int rows, Rows out);
  void project(int rows, Rows logits);

 private:
  void attend(const Attention&, const Norm&, const Pass&, const KeyValues* cache);
  void feed_forward(const FeedForward&, const Norm&, int rows);

  Backend& backend_;
  const Stack& stack_;
  Rows hidden_, wide_, attended_;
};

// Writes the keys and values of memory row r into each cross-attention's cache, at
// (sequence[r], position[r]).
void fill_memory_caches(Backend& backend, const Stack& stack, Rows memory, int rows,
                        const int32_t* sequence, const int32_t* position,
                        const std::vector<KeyValues>& caches);

// Float32 keys and values that have the same strides.
KeyValues float32_cache(const Attention& attention, float* keys, float* values,
                        int64_t sequence_stride, int64_t head_stride, int64_t position_stride);

// Added to a stride that a kernel walks down. Widths are often powers of two, and rows that far
// apart all fall into the same cache sets.
constexpr int kStridePadding = 64;

}  // namespace pf
