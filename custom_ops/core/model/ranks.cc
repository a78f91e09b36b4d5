#include "core/model/ranks.h"

namespace pf {
namespace {

pf_collectives collectives{};

float* checked(float* result) {
  if (!result) fail(PF_FAILED, "an exchange between the ranks failed");
  return result;
}

}  // namespace

Split read_split(Record& stack) {
  Split split;
  split.tensor_ranks = stack.integer("tensor_ranks", 1, kMaxSize, 1);
  split.stages = stack.integer("stages", 1, kMaxSize, 1);
  const int world = checked_size("the number of ranks", {split.tensor_ranks, split.stages});
  split.rank = stack.integer("rank", 0, world - 1, 0);
  split.micro_batch = stack.integer("micro_batch", 1, kMaxSize, 1);
  require(world == 1 || collectives.buffer, "the model is split across ", world,
          " ranks, but this process has joined no others");
  return split;
}

void set_collectives(const pf_collectives& table) { collectives = table; }

Ranks::Ranks(Backend& backend, const Split& split, int width)
    : backend_(backend), split_(split), width_(width) {}

Rows Ranks::buffer(int rows, int width) const {
  return {checked(collectives.buffer(product({rows, width}))), width};
}

// The rows pass through the collectives' own buffer. Without a norm, `normalize` only copies.
void Ranks::exchange(pf_collective collective, pf_group group, const Rows* from, const Rows* to,
                     int rows) const {
  if (group.size == 1) return;
  const Rows own = buffer(rows, width_);
  if (from) backend_.normalize({.x = *from, .y = own, .rows = rows, .width = width_});
  const Rows result{checked(collective(group)), width_};
  if (to) backend_.normalize({.x = result, .y = *to, .rows = rows, .width = width_});
}

pf_group Ranks::pipeline() const {
  const int stride = split_.tensor_ranks;
  return {.first = split_.rank % stride, .stride = stride, .size = split_.stages};
}

pf_group Ranks::world() const { return {.first = 0, .stride = 1, .size = split_.world()}; }

void Ranks::sum_over_stage(Rows x, int rows) const {
  const int size = split_.tensor_ranks;
  exchange(collectives.sum, {.first = split_.stage() * size, .stride = 1, .size = size}, &x, &x,
           rows);
}

void Ranks::sum_over_world(Rows x, int rows) const {
  exchange(collectives.sum, world(), &x, &x, rows);
}

void Ranks::receive_from_previous_stage(Rows x, int rows) const {
  if (split_.stage() > 0) exchange(collectives.receive, pipeline(), nullptr, &x, rows);
}

void Ranks::send_to_next_stage(Rows x, int rows) const {
  if (split_.stage() < split_.stages - 1) exchange(collectives.send, pipeline(), &x, nullptr, rows);
}

void Ranks::copy_from_last_stage(Rows x, int rows) const {
  const bool last = split_.stage() == split_.stages - 1;
  exchange(collectives.broadcast, pipeline(), last ? &x : nullptr, last ? nullptr : &x, rows);
}

void Ranks::project(Linear head, int vocabulary, const TopK* top) const {
  const int ranks = split_.world(), rows = head.rows;
  if (ranks == 1) {
    head.y_has_whole_panels = head.y.stride % kPanel == 0;
    return top ? backend_.linear_top_k(head, *top) : backend_.linear(head);
  }
  const Rows logits = head.y;
  const int widest = ceil_div(vocabulary, ranks);
  head.y = buffer(rows, widest);
  backend_.linear(head);
  const Rows gathered{checked(collectives.gather(world())), widest};
  for (int rank = 0; rank < ranks; ++rank) {
    backend_.normalize({.x = gathered.from_row(int64_t{rank} * rows),
                        .y = logits.from_column(split_.first_token(vocabulary, rank)),
                        .rows = rows,
                        .width = split_.tokens(vocabulary, rank)});
  }
  if (top) backend_.top_k(*top);
}

}  // namespace pf
