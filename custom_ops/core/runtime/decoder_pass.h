// One pass of the decoder for many requests: a step of their searches, and pieces of their prompts.
#pragma once

#include "core/runtime/draft.h"
#include "core/runtime/request.h"

namespace pf {

// The tokens [from, to) of a row's trail, which fill its cache and give no logits.
struct Piece {
  Row* row;
  int from, to;
};

inline int tokens_of(const std::vector<Piece>& pieces) {
  int tokens = 0;
  for (const Piece& piece : pieces) tokens += piece.to - piece.from;
  return tokens;
}

class DecoderPass {
 public:
  DecoderPass(Backend& backend, const Stack& decoder, KvPool& pool);

  // Whether pieces can go along with a step, which then reads the weights once for both.
  bool mixes() const { return mixes_; }

  // Views of the pool as it is now.
  const std::vector<KeyValues>& caches();

  // Both keep the pool's promises once the pieces have been read.
  void read(const std::vector<Piece>& pieces);
  // Takes up to `steps` steps, though not past the deadline. Pieces and drafts go with a single
  // one.
  void step(const std::vector<Row*>& rows, const std::vector<Piece>& pieces, Drafts* drafts,
            int steps, Clock::time_point deadline);

 private:
  // The rows of a step that one SearchBatch has.
  struct Group {
    SearchBatch batch{};
    int first_row = 0, rows = 0;
  };

  void lay_out(const std::vector<Row*>& rows);
  void make_room(int tokens, int logit_rows);
  void add_sequence(const Row& row, int beam);
  void list(const std::vector<Piece>& pieces);
  void point_at_sequences();
  int schedule();
  void issue_step(const std::vector<Piece>& pieces, Drafts* drafts);
  int choose_tokens(int rows, const int32_t* tokens);

  Backend& backend_;
  const Stack& decoder_;
  KvPool& pool_;
  const bool stops_early_, mixes_;  // With the first, pieces end at the last attention's keys.

  // The buffers only grow.
  std::optional<StackRunner> runner_;
  std::shared_ptr<float> logit_memory_;
  Rows logits_;
  int token_room_ = 0, logit_room_ = 0;

  Pass pass_;
  PassTable table_;
  Mirror<PoolBlock> block_mirrors_[kPoolParts];
  const PoolBlock* blocks_[kPoolParts] = {};
  // For each sequence: the beams of the step's rows, and then the rows of the pieces.
  std::vector<const int32_t*> slot_tables_;
  std::vector<const float*> vectors_;
  Mirror<const int32_t*> slot_tables_mirror_;
  Mirror<const float*> vectors_mirror_;

  // The layout lasts until a step has other rows.
  std::vector<int64_t> serials_;
  std::vector<Search> searches_;
  Mirror<Search> searches_mirror_;
  std::vector<Group> groups_;
  Buffer step_memory_;
  StepRows rows_{};
  int32_t* running_ = nullptr;
  int beams_ = 0, longest_memory_ = 0, max_keys_ = 0;
  bool is_recorded_ = false;  // No argument of a step has changed since the last loop.
};

}  // namespace pf
