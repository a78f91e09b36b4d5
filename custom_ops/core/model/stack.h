// The transformer stack. Tokens are packed without padding, so an encoder, a prompt and a decoding
// step are the same code, and differ only in which keys each token sees.
#pragma once

#include "core/kernels/transfers.h"
#include "core/model/model.h"
#include "core/search/place.h"

namespace pf {

// The tokens that go through the stack together. The arrays are back-end memory, of size `tokens`.
struct Pass {
  int tokens = 0;
  const int32_t* index = nullptr;  // The token's number among the keys of its sequence.
  // The parts of its Place, for the embedding's tables and for rotation.
  const int32_t *position = nullptr, *height_offset = nullptr, *width_offset = nullptr;
  const int32_t* type = nullptr;
  // Its place in the queue for experts that have a capacity (see LimitCapacity). A queue may have
  // begun in the runner's earlier passes. Null if each token is a queue of its own.
  const int32_t* queue_position = nullptr;
  VisibleKeys self{}, memory{};  // For self-attention and for cross-attention.
  // If set, each sequence's own `vectors` for StackRunner::embed.
  const float* const* sequence_vectors = nullptr;
  // One cache for each attention of the stack. If there are none, self-attention reads the keys of
  // this pass, and self.sequence holds the index of the first token of each token's sequence.
  std::vector<KeyValues> caches{};
  // A prompt's tokens need only fill the caches, so they stop once the last attention has stored
  // their keys. hidden() is then that sublayer's input, from which the last token can go on. Not in
  // a pipeline.
  enum class Part { kWhole, kToLastKeys, kFromLastAttention } part = Part::kWhole;
  // A pass without caches may also be run a few sublayers at a time, but not in a pipeline.
  size_t first_sublayer = 0, end_sublayer = SIZE_MAX;
  // If set, this is called after each cross-attention, while its queries are still in memory.
  std::function<void(const Attend&)> on_cross_attention{};
  // The token indices, ascending from 0, at which a pipeline may start a micro-batch. If empty, it
  // may start one anywhere, which requires that no token sees a later one.
  std::vector<int32_t> micro_batch_starts{};
};

// Collects a pass's tokens on the host, and uploads all their arrays in one copy.
class PassTable {
 public:
  struct Token {
    int32_t id = 0, index = 0;
    Place place{};
    int32_t sequence = 0, visible = 0;                // These become Pass::self,
    int32_t memory_sequence = 0, memory_visible = 0;  // and these Pass::memory.
    int32_t queue_position = 0;
  };

  void add(const Token& token) { tokens_.push_back(token); }
  int size() const { return static_cast<int>(tokens_.size()); }
  void clear() { tokens_.clear(); }

  // Points the pass at the tokens, returns their ids, and starts an empty list. The next upload
  // overwrites this one.
  const int32_t* upload(Backend& backend, Pass& pass);

 private:
  std::vector<Token> tokens_;
  std::vector<int32_t> columns_;
  Mirror<int32_t> mirror_;
};

// Runs a stack on passes of up to `max_tokens` tokens, and owns the buffers for that.
class StackRunner {
 public:
  StackRunner(Backend& backend, const Stack& stack, int max_tokens);

  // The residual stream: the input and the output of run().
  Rows hidden() const { return hidden_; }

  // Fills hidden(). The ids that follow the embedding's vocabulary stand for the rows of `vectors`.
  void embed(const int32_t* ids, const Pass& pass, const float* vectors = nullptr);
  void run(const Pass& pass);
  // These apply the final norm to hidden(), and `project` also applies the head.
  void finish(int tokens, Rows out);
  // If `top` is given, it is applied to the logits, which may then be left unwritten.
  void project(int first_token, int tokens, Rows logits, const TopK* top = nullptr);

 private:
  // Where a sublayer's body puts its result.
  struct Target {
    Rows y;
    Combine combine = Combine::kStore;
  };

  void run_sublayers(const Pass&);
  Target for_this_rank(Target) const;
  void normalize(const Norm&, Rows x, int tokens, Target);
  void attend(const Attention&, const Norm&, const Pass&, const KeyValues* cache, Target);
  void feed_forward(const FeedForward&, const Norm&, Rows x, int tokens, Target);
  void run_experts(const Experts&, const Norm&, const Pass&, int32_t* taken, Target);
  void adapt(const Adapter&, int tokens);

  Backend& backend_;
  const Stack& stack_;
  const Ranks ranks_;
  Buffer memory_;
  int first_token_ = 0;  // Where the micro-batch starts in its pass, as `hidden_` and `wide_` do.
  Rows hidden_;
  Rows wide_;       // Queries, keys and values; a feed-forward's inner layer; or a router's logits.
  Rows attended_;   // An attention's result, before its output projection.
  Rows branch_;     // A body's result, if an adapter or a norm comes before the residual sum.
  Rows temporary_;  // The experts' normalised input, or an adapter's result before its norm.
  Rows expert_results_;  // One sorted row for each choice of an expert.
  TopK choices_{};       // Picks each token's experts.
  Routing routing_{};
  int32_t* taken_;  // LimitCapacity's counts for all the Experts sublayers, end to end.
};

// Projects the memory (the encoder's output) into a decoder's cross-attention caches.
class MemoryWriter {
 public:
  MemoryWriter(Backend& backend, const Stack& decoder, int max_tokens);

  // The keys and values of the memory's token t go to (sequence[t], index[t]) in each cache.
  void write(Rows memory, int tokens, const int32_t* sequence, const int32_t* index,
             const std::vector<KeyValues>& caches);

 private:
  Backend& backend_;
  const std::vector<const Attention*> attentions_;
  Buffer memory_;
  Rows keys_, values_;
};

}  // namespace pf
