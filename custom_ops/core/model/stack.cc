#include "core/model/stack.h"

#include <algorithm>

namespace pf {
namespace {

Linear linear_of(const Projection& projection, Rows x, Rows y, int tokens, const Norm& norm = {},
                 Combine combine = Combine::kStore) {
  return {x, y, tokens, norm, projection.weight, projection.bias, 1, Activation::kNone, combine};
}

Rows buffer(Backend& backend, int tokens, int64_t stride) {
  return {backend.temporary<float>(product({tokens, stride})), stride};
}

// Where each micro-batch ends. With two for each stage, the stages are busy two thirds of the time.
std::vector<int> micro_batches(const Pass& pass, const Split& split) {
  const int count =
      pass.watch_memory ? 1 : std::min(pass.tokens / split.micro_batch, 2 * split.stages);
  std::vector<int> ends;
  for (int i = 1; i < count; ++i) {
    int end = static_cast<int>(pass.tokens * int64_t{i} / count);
    if (!pass.boundaries.empty())
      end = std::upper_bound(pass.boundaries.begin(), pass.boundaries.end(), end)[-1];
    if (end > (ends.empty() ? 0 : ends.back())) ends.push_back(end);
  }
  ends.push_back(pass.tokens);
  return ends;
}

Pass part_of(Pass pass, int first, int end) {
  pass.tokens = end - first;
  for (const int32_t** column :
       {&pass.slot, &pass.position, &pass.queue_position, &pass.self.sequence, &pass.self.visible,
        &pass.memory.sequence, &pass.memory.visible, &pass.stored_sequence, &pass.stored_slot}) {
    if (*column) *column += first;
  }
  for (Mask* mask : {&pass.self.mask, &pass.memory.mask}) {
    if (mask->data) mask->data = mask->row(first, 0);
  }
  return pass;
}

}  // namespace

KeyValues float32_cache(const Attention& a, float* keys, float* values, int64_t sequence_stride,
                        int64_t head_stride, int64_t position_stride) {
  const auto plane = [&](float* data) {
    return Plane{data, sequence_stride, head_stride, position_stride, a.head_size, 0};
  };
  return {plane(keys), plane(values), PF_FLOAT32, a.cache_heads, a.head_size};
}

const int32_t* PassTable::upload(Backend& backend, Pass& pass) {
  const int32_t* ids = nullptr;
  const std::pair<int32_t Token::*, const int32_t**> fields[] = {
      {&Token::id, &ids},
      {&Token::slot, &pass.slot},
      {&Token::position, &pass.position},
      {&Token::queue_position, &pass.queue_position},
      {&Token::sequence, &pass.self.sequence},
      {&Token::visible, &pass.self.visible},
      {&Token::memory_sequence, &pass.memory.sequence},
      {&Token::memory_visible, &pass.memory.visible}};
  if (!device_ || tokens_.size() > capacity_) {
    capacity_ = std::max(capacity_, tokens_.size());
    device_ = backend.temporary<int32_t>(capacity_ * std::size(fields));
  }
  std::vector<int32_t> columns;
  columns.reserve(tokens_.size() * std::size(fields));
  for (const auto& [field, column] : fields) {
    *column = device_ + columns.size();
    for (const Token& token : tokens_) columns.push_back(token.*field);
  }
  backend.upload(device_, columns);
  pass.tokens = size();
  tokens_.clear();
  return ids;
}

StackRunner::StackRunner(Backend& backend, const Stack& stack, int max_tokens)
    : backend_(backend), stack_(stack), ranks_(backend, stack.split, stack.width) {
  int wide = 0, attended = 0, branch = 0, spare = 0, chosen = 0, most_experts = 0;
  int64_t experts = 0;
  for (const Sublayer& sublayer : stack.sublayers) {
    if (const auto* a = std::get_if<Attention>(&sublayer.body)) {
      wide = std::max(wide, a->query_width() + 2 * a->cache_width());
      attended = std::max(attended, a->query_width());
    } else if (const auto* e = std::get_if<Experts>(&sublayer.body)) {
      const int inner = checked_size("chosen x inner", {e->chosen, e->up.weight.out});
      wide = std::max({wide, inner, e->count});
      chosen = std::max(chosen, e->chosen);
      most_experts = std::max(most_experts, e->count);
      experts += e->count;
      spare = stack.width;
    } else {
      wide = std::max(wide, std::get<FeedForward>(sublayer.body).up.weight.out);
    }
    if (!sublayer.adds_directly()) branch = stack.width;
    if (sublayer.adapter) {
      wide = std::max(wide, sublayer.adapter->g.up.weight.out);
      spare = stack.width;
    }
  }
  hidden_ = buffer(backend, max_tokens, stack.width);
  wide_ = buffer(backend, max_tokens, round_up(wide, kPanel) + kStridePadding);
  attended_ = buffer(backend, max_tokens, attended);
  branch_ = buffer(backend, max_tokens, branch);
  spare_ = buffer(backend, max_tokens, spare);
  const int choices = checked_size("tokens x chosen experts", {max_tokens, chosen});
  results_ = buffer(backend, choices, stack.width);
  routing_.offsets = backend.temporary<int32_t>(most_experts + (chosen > 0));
  routing_.sorted_row = backend.temporary<int32_t>(choices);
  routing_.source_row = backend.temporary<int32_t>(choices);
  choices_.logits = wide_;
  routing_.expert = choices_.ids = backend.temporary<int32_t>(choices);
  routing_.logit = choices_.values = backend.temporary<float>(choices);
  choices_.log_sum_exp = buffer(backend, max_tokens, chosen > 0).data;
  taken_ = backend.temporary<int32_t>(experts);
}

void StackRunner::embed(const int32_t* tokens, const Pass& pass, const float* vectors) {
  const Embedding& e = *stack_.embedding;
  const Split& split = stack_.split;
  // One rank has each token's column, and one adds the positions.
  const float* positions = vectors || split.rank == 0 ? e.positions : nullptr;
  backend_.embed({hidden_, pass.tokens, tokens, pass.position, e.table, e.scale, e.zero_id,
                  positions, vectors, split.first_token(e.vocabulary, split.rank)});
  if (!vectors) ranks_.sum_over_world(hidden_, pass.tokens);
  if (e.norm.kind != NormKind::kNone) {
    backend_.normalize({hidden_, hidden_, pass.tokens, stack_.width, e.norm});
  }
}

// A stage starts on the next micro-batch while the later ones work on this one.
void StackRunner::run(const Pass& pass) {
  if (stack_.split.stages == 1) return run_sublayers(pass);
  StackRunner part = *this;
  for (int end : micro_batches(pass, stack_.split)) {
    const int first = part.first_row_;
    part.hidden_.data = hidden_[first];
    part.wide_.data = wide_[first];
    ranks_.receive_from_previous_stage(part.hidden_, end - first);
    part.run_sublayers(part_of(pass, first, end));
    ranks_.send_to_next_stage(part.hidden_, end - first);
    part.first_row_ = end;
  }
  ranks_.copy_from_last_stage(hidden_, pass.tokens);
}

// A stage's ranks sum their results in place, so only the first may count what was there.
StackRunner::Target StackRunner::share_of(Target target) const {
  const bool first = stack_.split.rank % stack_.split.tensor_ranks == 0;
  return {target.y, first ? target.combine : Combine::kStore};
}

void StackRunner::run_sublayers(const Pass& pass) {
  const KeyValues* cache = pass.caches.empty() ? nullptr : pass.caches.data();
  int32_t* taken = taken_;
  for (const Sublayer& sublayer : stack_.sublayers) {
    const bool direct = sublayer.adds_directly();
    const Target target =
        share_of(direct ? Target{hidden_, Combine::kAdd} : Target{branch_, Combine::kStore});
    if (const auto* attention = std::get_if<Attention>(&sublayer.body)) {
      attend(*attention, sublayer.before, pass, cache, target);
      if (cache) ++cache;
    } else if (const auto* experts = std::get_if<Experts>(&sublayer.body)) {
      route(*experts, sublayer.before, pass, taken, target);
      taken += experts->count;
    } else {
      feed_forward(std::get<FeedForward>(sublayer.body), sublayer.before, hidden_, pass.tokens,
                   target);
    }
    ranks_.sum_over_stage(target.y, pass.tokens);
    if (sublayer.adapter) adapt(*sublayer.adapter, pass.tokens);
    if (!direct) {
      backend_.normalize({branch_, hidden_, pass.tokens, stack_.width, sublayer.output, true});
    }
    if (sublayer.after.kind != NormKind::kNone) {
      backend_.normalize({hidden_, hidden_, pass.tokens, stack_.width, sublayer.after});
    }
  }
}

void StackRunner::attend(const Attention& a, const Norm& norm, const Pass& pass,
                         const KeyValues* cache, Target target) {
  Rows part = wide_;
  for (size_t i = 0; i < (a.cross ? 1 : a.inputs.size()); ++i) {
    backend_.linear(linear_of(a.inputs[i], hidden_, part, pass.tokens, norm));
    part = part.from_column(a.inputs[i].weight.out);
  }
  if (a.rotary || a.query_norm.kind != NormKind::kNone || a.key_norm.kind != NormKind::kNone) {
    backend_.rotate({wide_, pass.tokens, a.heads, a.cache_heads, a.head_size, a.query_norm,
                     a.key_norm, a.rotary, a.rotary_scale, pass.position});
  }
  const Rows keys = wide_.from_column(a.query_width());
  const Rows values = keys.from_column(a.cache_width());
  const KeyValues source = cache ? *cache
                                 : float32_cache(a, keys[-first_row_], values[-first_row_],
                                                 keys.stride, a.head_size, keys.stride);
  const VisibleKeys& span = a.cross ? pass.memory : pass.self;
  const Attend attention{wide_, attended_, pass.tokens, a.heads,  a.scale, source,
                         span,  pass.slot, a.bias,      a.window, a.cap};
  if (cache && !a.cross) {
    const Append fresh{keys,
                       values,
                       pass.tokens,
                       pass.stored_slot ? pass.stored_sequence : span.sequence,
                       pass.stored_slot ? pass.stored_slot : pass.slot,
                       source};
    backend_.append_and_attend(fresh, attention);
  } else {
    backend_.attend(attention);
  }
  if (a.cross && pass.watch_memory) pass.watch_memory(attention);
  backend_.linear(linear_of(a.out, attended_, target.y, pass.tokens, {}, target.combine));
}

void StackRunner::feed_forward(const FeedForward& f, const Norm& norm, Rows x, int tokens,
                               Target target) {
  Linear up = linear_of(f.up, x, wide_, tokens, norm);
  up.activation = f.activation;
  backend_.linear(up);
  if (f.gate) backend_.linear(linear_of(*f.gate, x, wide_, tokens, norm, Combine::kMultiply));
  backend_.linear(linear_of(f.down, wide_, target.y, tokens, {}, target.combine));
}

void StackRunner::route(const Experts& e, const Norm& norm, const Pass& pass, int32_t* taken,
                        Target target) {
  const int tokens = pass.tokens;
  backend_.normalize({hidden_, spare_, tokens, stack_.width, norm});
  backend_.linear(linear_of(e.router, spare_, choices_.logits, tokens));
  routing_.rows = choices_.rows = tokens;
  routing_.experts = choices_.vocabulary = e.count;
  routing_.chosen = choices_.count = e.chosen;
  backend_.top_k(choices_);
  if (e.capacity > 0 && pass.queue_position) {
    backend_.limit_capacity({tokens, e.count, e.chosen, e.capacity, pass.queue_position,
                             choices_.ids, choices_.values, taken});
  }
  backend_.group(routing_);
  const Rows inner{wide_.data, wide_.stride / e.chosen};
  Linear up = linear_of(e.up, spare_, inner, routing_.choices());
  up.activation = e.activation;
  backend_.routed({up, routing_, true});
  backend_.routed({linear_of(e.down, inner, results_, routing_.choices()), routing_, false});
  backend_.mix({results_, target.y, stack_.width, routing_, choices_.log_sum_exp, target.combine});
}

void StackRunner::adapt(const Adapter& a, int tokens) {
  const Target target = a.post ? Target{spare_, Combine::kStore} : Target{branch_, Combine::kAdd};
  feed_forward(a.g, a.post ? Norm{} : a.norm, branch_, tokens, share_of(target));
  ranks_.sum_over_stage(target.y, tokens);
  if (a.post) backend_.normalize({spare_, branch_, tokens, stack_.width, a.norm, true});
}

void StackRunner::finish(int tokens, Rows out) {
  backend_.normalize({hidden_, out, tokens, stack_.width, stack_.final_norm});
}

void StackRunner::project(int first_row, int tokens, Rows logits) {
  const Rows x{hidden_[first_row], hidden_.stride};
  Linear head = linear_of(stack_.head->projection, x, logits, tokens, stack_.final_norm);
  head.scale = stack_.head->scale;
  head.cap = stack_.head->cap;
  ranks_.project(head, stack_.vocabulary());
}

MemoryWriter::MemoryWriter(Backend& backend, const Stack& decoder, int max_tokens)
    : backend_(backend), attentions_(decoder.attentions()) {
  int width = 0;
  for (const Attention* a : attentions_) width = std::max(width, a->cache_width());
  keys_ = buffer(backend, max_tokens, 2 * width);
  values_ = keys_.from_column(width);
}

void MemoryWriter::write(Rows memory, int tokens, const int32_t* sequence, const int32_t* slot,
                         const std::vector<KeyValues>& caches) {
  for (size_t i = 0; i < attentions_.size(); ++i) {
    if (!attentions_[i]->cross) continue;
    backend_.linear(linear_of(attentions_[i]->inputs[1], memory, keys_, tokens));
    backend_.linear(linear_of(attentions_[i]->inputs[2], memory, values_, tokens));
    backend_.append({keys_, values_, tokens, sequence, slot, caches[i]});
  }
}

}  // namespace pf
