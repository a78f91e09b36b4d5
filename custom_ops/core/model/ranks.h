// How a stack is split across processes (ranks), and the collectives that they call.
#pragma once

#include "core/base/record.h"
#include "core/kernels/backend.h"

namespace pf {

// The layers are divided into pipeline `stages`, and each stage's weights among `tensor_ranks`
// neighbouring ranks. The vocabulary is divided among all ranks.
struct Split {
  int tensor_ranks = 1, stages = 1, rank = 0;
  int micro_batch = 1;  // The fewest tokens in a micro-batch.

  int world() const { return tensor_ranks * stages; }
  int stage() const { return rank / tensor_ranks; }
  int first_token(int vocabulary, int of_rank) const {
    return static_cast<int>(int64_t{vocabulary} * of_rank / world());
  }
  int tokens(int vocabulary, int of_rank) const {
    return first_token(vocabulary, of_rank + 1) - first_token(vocabulary, of_rank);
  }
};

Split read_split(Record& stack);

void set_collectives(const pf_collectives& table);

// Every rank must call these in the same order. With one rank, nothing is exchanged.
class Ranks {
 public:
  Ranks(Backend& backend, const Split& split, int width);

  // These work in place, on `rows` rows of the stack's width.
  void sum_over_stage(Rows x, int rows) const;
  void sum_over_world(Rows x, int rows) const;
  void receive_from_previous_stage(Rows x, int rows) const;
  void send_to_next_stage(Rows x, int rows) const;
  void copy_from_last_stage(Rows x, int rows) const;

  // Runs `head` on this rank's part of the vocabulary, and gathers all ranks' logits in head.y. The
  // padding after each row may be overwritten.
  void project(Linear head, int vocabulary, const TopK* top) const;

 private:
  Rows buffer(int rows, int width) const;
  void exchange(pf_collective collective, pf_group group, const Rows* from, const Rows* to,
                int rows) const;
  pf_group pipeline() const;
  pf_group world() const;

  Backend& backend_;
  const Split split_;
  const int width_;
};

}  // namespace pf
