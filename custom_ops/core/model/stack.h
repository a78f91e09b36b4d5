// The transformer stack. Tokens are packed without padding, so an encoder, a prompt and a decoding
// step are the same code with other spans.
#pragma once

#include "core/model/model.h"

namespace pf {

// The tokens of one pass.
struct Pass {
  int tokens = 0;
  const int32_t* slot = nullptr;      // [tokens]: among the keys of its sequence
  const int32_t* position = nullptr;  // [tokens]: for position tables and rotation
  // [tokens]: how many tokens queue before it for experts that have a capacity. They are the tokens
  // just before it, in this pass or the runner's last ones. Null if each token comes alone.
  const int32_t* queue_position = nullptr;
  VisibleKeys self, memory;
  // [tokens]: where new keys go, if not to self.sequence and `slot`. Only on the CPU.
  const int32_t *stored_sequence = nullptr, *stored_slot = nullptr;
  // One for each attention of the stack, or none at all: then self-attention reads the keys of this
  // pass, and self.sequence holds the first row of each row's sequence.
  std::vector<KeyValues> caches;
  // If set, it is shown each cross-attention while the queries are still there.
  std::function<void(const Attend&)> watch_memory;
  // The tokens, from 0 up, at which a micro-batch may start. Empty if any row may: then no row sees
  // a later one.
  std::vector<int32_t> boundaries;
};

// A pass's tokens, listed on the host and uploaded at once.
class PassTable {
 public:
  struct Token {
    int32_t id, slot, position, sequence, visible, memory_sequence, memory_visible;
    int32_t queue_position = 0;
  };

  // Room for `capacity` tokens is allocated once; a longer list allocates anew.
  explicit PassTable(int capacity = 0) : capacity_(capacity) {}

  void add(const Token& token) { tokens_.push_back(token); }
  int size() const { return static_cast<int>(tokens_.size()); }

  // Points the pass at the tokens, returns their ids, and starts an empty list. The next upload
  // overwrites this one.
  const int32_t* upload(Backend& backend, Pass& pass);

 private:
  std::vector<Token> tokens_;
  int32_t* device_ = nullptr;
  size_t capacity_;
};

// A stack and the buffers for up to `max_tokens` tokens.
class StackRunner {
 public:
  StackRunner(Backend& backend, const Stack& stack, int max_tokens);

  // The residual stream: the input and the output of run().
  Rows hidden() const { return hidden_; }

  // With `vectors`, the tokens number their rows.
  void embed(const int32_t* tokens, const Pass& pass, const float* vectors = nullptr);
  void run(const Pass& pass);
  void finish(int tokens, Rows out);
  void project(int first_row, int tokens, Rows logits);

 private:
  // Where a sublayer's body puts its result.
  struct Target {
    Rows y;
    Combine combine;
  };

  void run_sublayers(const Pass&);
  Target share_of(Target) const;
  void attend(const Attention&, const Norm&, const Pass&, const KeyValues* cache, Target);
  void feed_forward(const FeedForward&, const Norm&, Rows x, int tokens, Target);
  void route(const Experts&, const Norm&, const Pass&, int32_t* taken, Target);
  void adapt(const Adapter&, int tokens);

  Backend& backend_;
  const Stack& stack_;
  const Ranks ranks_;
  int first_row_ = 0;  // Of a micro-batch, in its pass. `hidden_` and `wide_` start there.
  Rows hidden_, wide_, attended_;
  Rows branch_;     // A body's result, where more happens to it before the residual sum.
  Rows spare_;      // The experts' input, or an adapter's result before its norm.
  Rows results_;    // Of experts, a sorted row for each choice.
  TopK choices_{};  // Of experts.
  Routing routing_{};
  int32_t* taken_;  // LimitCapacity's counts, for one Experts after another.
};

class MemoryWriter {
 public:
  MemoryWriter(Backend& backend, const Stack& decoder, int max_tokens);

  // Writes the keys and values of memory row r into each cross-attention's cache, at
  // (sequence[r], slot[r]).
  void write(Rows memory, int tokens, const int32_t* sequence, const int32_t* slot,
             const std::vector<KeyValues>& caches);

 private:
  Backend& backend_;
  const std::vector<const Attention*> attentions_;
  Rows keys_, values_;
};

// Float32 keys and values that have the same strides.
KeyValues float32_cache(const Attention& attention, float* keys, float* values,
                        int64_t sequence_stride, int64_t head_stride, int64_t position_stride);

// Added to a stride that a kernel walks down. Widths are often powers of two, and rows that far
// apart all fall into the same cache sets.
constexpr int kStridePadding = 64;

}  // namespace pf
