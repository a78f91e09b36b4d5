#include "core/model/stack.h"

#include <algorithm>

#include "core/base/interrupt.h"

namespace pf {
namespace {

Linear linear_of(const Projection& projection, Rows x, Rows y, int tokens, const Norm& norm = {},
                 Combine combine = Combine::kStore) {
  return {.x = x,
          .y = y,
          .rows = tokens,
          .norm = norm,
          .weight = projection.weight,
          .bias = projection.bias,
          .combine = combine};
}

Rows take_rows(Arena& arena, int tokens, int64_t stride) {
  return {arena.take<float>({tokens, stride}), stride};
}

// Returns where each micro-batch ends. Two for each stage keep the stages two thirds busy.
std::vector<int> micro_batches(const Pass& pass, const Split& split) {
  const int count =
      pass.on_cross_attention ? 1 : std::min(pass.tokens / split.micro_batch, 2 * split.stages);
  std::vector<int> ends;
  for (int i = 1; i < count; ++i) {
    int end = static_cast<int>(pass.tokens * int64_t{i} / count);
    if (const auto& starts = pass.micro_batch_starts; !starts.empty()) {
      end = std::upper_bound(starts.begin(), starts.end(), end)[-1];
    }
    if (end > (ends.empty() ? 0 : ends.back())) ends.push_back(end);
  }
  ends.push_back(pass.tokens);
  return ends;
}

// Whether the pass has done its work once it has written this cache.
bool ends_at(const Pass& pass, const KeyValues* cache) {
  return pass.part == Pass::Part::kToLastKeys && cache == &pass.caches.back();
}

Pass part_of(Pass pass, int first, int end) {
  pass.tokens = end - first;
  for (const int32_t** column :
       {&pass.index, &pass.position, &pass.height_offset, &pass.width_offset, &pass.type,
        &pass.queue_position, &pass.self.sequence, &pass.self.count, &pass.memory.sequence,
        &pass.memory.count}) {
    if (*column) *column += first;
  }
  for (Mask* mask : {&pass.self.mask, &pass.memory.mask}) {
    if (mask->data) mask->data = mask->row(first, 0);
  }
  return pass;
}

}  // namespace

const int32_t* PassTable::upload(Backend& backend, Pass& pass) {
  constexpr int kColumns = sizeof(Token) / sizeof(int32_t);
  columns_.resize(tokens_.size() * kColumns);
  for (size_t t = 0; t < tokens_.size(); ++t) {
    int32_t values[kColumns];
    std::memcpy(values, &tokens_[t], sizeof values);
    for (int c = 0; c < kColumns; ++c) columns_[c * tokens_.size() + t] = values[c];
  }
  const int32_t* uploaded = mirror_.of(backend, columns_);
  const auto column = [&](auto... path) {
    const Token token;
    const auto* field = reinterpret_cast<const char*>(&(token.*....*path));
    return uploaded + (field - reinterpret_cast<const char*>(&token)) / 4 * tokens_.size();
  };
  const int32_t* ids = column(&Token::id);
  pass.index = column(&Token::index);
  pass.position = column(&Token::place, &Place::position);
  pass.height_offset = column(&Token::place, &Place::height_offset);
  pass.width_offset = column(&Token::place, &Place::width_offset);
  pass.type = column(&Token::place, &Place::type);
  pass.queue_position = column(&Token::queue_position);
  pass.self.sequence = column(&Token::sequence);
  pass.self.count = column(&Token::visible);
  pass.memory.sequence = column(&Token::memory_sequence);
  pass.memory.count = column(&Token::memory_visible);
  pass.tokens = size();
  tokens_.clear();
  return ids;
}

StackRunner::StackRunner(Backend& backend, const Stack& stack, int max_tokens)
    : backend_(backend), stack_(stack), ranks_(backend, stack.split, stack.width) {
  // Each buffer is as wide as the sublayer that needs most of it.
  int wide = 0, attended = 0, branch = 0, temporary = 0, chosen = 0, most_experts = 0;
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
      temporary = stack.width;
    } else {
      wide = std::max(wide, std::get<FeedForward>(sublayer.body).up.weight.out);
    }
    if (!sublayer.adds_directly()) branch = stack.width;
    if (sublayer.adapter) {
      wide = std::max(wide, sublayer.adapter->feed_forward.up.weight.out);
      temporary = stack.width;
    }
  }
  if (stack.head && stack.head->transform) {
    wide = std::max(wide, stack.head->transform->projection.weight.out);
  }
  const int choices = checked_size("tokens x chosen experts", {max_tokens, chosen});
  memory_ = backend.block_for([&](Arena& arena) {
    hidden_ = take_rows(arena, max_tokens, stack.width);
    wide_ = take_rows(arena, max_tokens, round_up(wide, kPanel) + kStridePadding);
    attended_ = take_rows(arena, max_tokens, attended);
    branch_ = take_rows(arena, max_tokens, branch);
    temporary_ = take_rows(arena, max_tokens, temporary);
    expert_results_ = take_rows(arena, choices, stack.width);
    routing_.offsets = arena.take<int32_t>({most_experts + (chosen > 0)});
    routing_.sorted_row = arena.take<int32_t>({choices});
    routing_.source_row = arena.take<int32_t>({choices});
    choices_.logits = wide_;
    routing_.expert = choices_.ids = arena.take<int32_t>({choices});
    routing_.logit = choices_.values = arena.take<float>({choices});
    choices_.log_sum_exp = arena.take<float>({max_tokens, chosen > 0});
    taken_ = arena.take<int32_t>({experts});
  });
}

void StackRunner::embed(const int32_t* ids, const Pass& pass, const float* vectors) {
  const Embedding& e = *stack_.embedding;
  const Split& split = stack_.split;
  // The ranks' results are summed: only one has a token's column, and rank 0 adds all else.
  const bool adds = split.rank == 0;
  backend_.embed({.y = hidden_,
                  .rows = pass.tokens,
                  .tokens = ids,
                  .position = pass.position,
                  .table = e.table,
                  .scale = e.scale,
                  .zero_id = e.zero_id,
                  .positions = adds ? e.positions : nullptr,
                  .types = adds ? e.types : nullptr,
                  .type = pass.type,
                  .vectors = adds ? vectors : nullptr,
                  .sequence_vectors = adds ? pass.sequence_vectors : nullptr,
                  .sequence = pass.self.sequence,
                  .first_vector = e.vocabulary,
                  .first_id = split.first_token(e.vocabulary, split.rank)});
  ranks_.sum_over_world(hidden_, pass.tokens);
  if (e.norm.kind != NormKind::kNone) normalize(e.norm, hidden_, pass.tokens, {hidden_});
}

// In a pipeline, a stage starts on the next micro-batch while later stages work on this one.
void StackRunner::run(const Pass& pass) {
  if (stack_.split.stages == 1) return run_sublayers(pass);
  StackRunner part = *this;
  for (int end : micro_batches(pass, stack_.split)) {
    const int first = part.first_token_;
    part.hidden_.data = hidden_[first];
    part.wide_.data = wide_[first];
    ranks_.receive_from_previous_stage(part.hidden_, end - first);
    part.run_sublayers(part_of(pass, first, end));
    ranks_.send_to_next_stage(part.hidden_, end - first);
    part.first_token_ = end;
  }
  ranks_.copy_from_last_stage(hidden_, pass.tokens);
}

// A stage's ranks sum their targets, so only the first rank may add to the target's old contents.
StackRunner::Target StackRunner::for_this_rank(Target target) const {
  const bool first = stack_.split.rank % stack_.split.tensor_ranks == 0;
  return {target.y, first ? target.combine : Combine::kStore};
}

void StackRunner::normalize(const Norm& norm, Rows x, int tokens, Target target) {
  const bool add = target.combine == Combine::kAdd;
  backend_.normalize(
      {.x = x, .y = target.y, .rows = tokens, .width = stack_.width, .norm = norm, .add = add});
}

void StackRunner::run_sublayers(const Pass& pass) {
  const KeyValues* cache = pass.caches.empty() ? nullptr : pass.caches.data();
  int32_t* taken = taken_;
  const std::vector<Sublayer>& sublayers = stack_.sublayers;
  size_t first = pass.first_sublayer;
  if (pass.part == Pass::Part::kFromLastAttention) {
    first = sublayers.size() - 1, cache = &pass.caches.back();
    while (!std::holds_alternative<Attention>(sublayers[first].body)) --first;
  }
  for (size_t i = first; i < std::min(sublayers.size(), pass.end_sublayer); ++i) {
    const Sublayer& sublayer = sublayers[i];
    if (is_interrupted()) fail_interrupted();
    const Norm& norm = sublayer.norm_before;
    const bool direct = sublayer.adds_directly();
    const Target target = for_this_rank(direct ? Target{hidden_, Combine::kAdd} : Target{branch_});
    if (const auto* attention = std::get_if<Attention>(&sublayer.body)) {
      attend(*attention, norm, pass, cache, target);
      if (ends_at(pass, cache)) return;
      if (cache) ++cache;
    } else if (const auto* experts = std::get_if<Experts>(&sublayer.body)) {
      run_experts(*experts, norm, pass, taken, target);
      taken += experts->count;
    } else {
      feed_forward(std::get<FeedForward>(sublayer.body), norm, hidden_, pass.tokens, target);
    }
    ranks_.sum_over_stage(target.y, pass.tokens);
    if (sublayer.adapter) adapt(*sublayer.adapter, pass.tokens);
    if (!direct) normalize(sublayer.norm_output, branch_, pass.tokens, {hidden_, Combine::kAdd});
    if (sublayer.norm_after.kind != NormKind::kNone) {
      normalize(sublayer.norm_after, hidden_, pass.tokens, {hidden_});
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
    backend_.rotate({.x = wide_,
                     .rows = pass.tokens,
                     .query_heads = a.heads,
                     .key_heads = a.cache_heads,
                     .head_size = a.head_size,
                     .query_norm = a.query_norm,
                     .key_norm = a.key_norm,
                     .frequencies = a.rotary,
                     .scale = a.rotary_scale,
                     .position = pass.position,
                     .height_from = a.height_from,
                     .width_from = a.width_from,
                     .height_offset = pass.height_offset,
                     .width_offset = pass.width_offset});
  }
  const Rows keys = wide_.from_column(a.query_width());
  const Rows values = keys.from_column(a.cache_width());
  // Without a cache, the keys are read where they lie, and a sequence starts at any token.
  const CacheStrides in_place{
      .sequence = keys.stride, .head = a.head_size, .position = keys.stride};
  const Attend attention{
      .queries = wide_,
      .y = attended_,
      .rows = pass.tokens,
      .heads = a.heads,
      .scale = a.scale,
      .cache =
          cache ? *cache : a.view(keys[-first_token_], values[-first_token_], PF_FLOAT32, in_place),
      .visible = a.cross ? pass.memory : pass.self,
      .position = pass.index,
      .bias = a.bias,
      .window = a.window,
      .cap = a.cap,
      .rounds_inputs = a.out.weight.rounds_inputs};
  if (cache && !a.cross) {
    const Append appended{.keys = keys,
                          .values = values,
                          .rows = pass.tokens,
                          .sequence = pass.self.sequence,
                          .position = pass.index,
                          .cache = *cache,
                          .slots = pass.self.slots};
    if (ends_at(pass, cache)) return backend_.append(appended);
    backend_.append_and_attend(appended, attention);
  } else {
    backend_.attend(attention);
  }
  if (a.cross && pass.on_cross_attention) pass.on_cross_attention(attention);
  backend_.linear(linear_of(a.out, attended_, target.y, pass.tokens, {}, target.combine));
}

void StackRunner::feed_forward(const FeedForward& f, const Norm& norm, Rows x, int tokens,
                               Target target) {
  Linear up = linear_of(f.up, x, wide_, tokens, norm);
  up.activation = f.activation;
  if (f.gate) up.gate = f.gate->weight, up.gate_bias = f.gate->bias;
  backend_.linear(up);
  backend_.linear(linear_of(f.down, wide_, target.y, tokens, {}, target.combine));
}

void StackRunner::run_experts(const Experts& e, const Norm& norm, const Pass& pass, int32_t* taken,
                              Target target) {
  const int tokens = pass.tokens;
  normalize(norm, hidden_, tokens, {temporary_});
  backend_.linear(linear_of(e.router, temporary_, choices_.logits, tokens));
  routing_.rows = choices_.rows = tokens;
  routing_.experts = choices_.vocabulary = e.count;
  routing_.chosen = choices_.count = e.chosen;
  backend_.top_k(choices_);
  if (e.capacity > 0 && pass.queue_position) {
    backend_.limit_capacity({.rows = tokens,
                             .experts = e.count,
                             .chosen = e.chosen,
                             .capacity = e.capacity,
                             .queue_position = pass.queue_position,
                             .expert = choices_.ids,
                             .logit = choices_.values,
                             .taken = taken});
  }
  backend_.sort_by_expert(routing_);
  const Rows inner{wide_.data, wide_.stride / e.chosen};
  Linear up = linear_of(e.up, temporary_, inner, routing_.choices());
  up.activation = e.activation;
  backend_.expert_linear({.linear = up, .routing = routing_, .gathers = true});
  const Linear down = linear_of(e.down, inner, expert_results_, routing_.choices());
  backend_.expert_linear({.linear = down, .routing = routing_});
  backend_.mix_experts({.results = expert_results_,
                        .y = target.y,
                        .width = stack_.width,
                        .routing = routing_,
                        .log_sum_exp = choices_.log_sum_exp,
                        .combine = target.combine});
}

void StackRunner::adapt(const Adapter& a, int tokens) {
  const Target target = a.post ? Target{temporary_} : Target{branch_, Combine::kAdd};
  feed_forward(a.feed_forward, a.post ? Norm{} : a.norm, branch_, tokens, for_this_rank(target));
  ranks_.sum_over_stage(target.y, tokens);
  if (a.post) normalize(a.norm, temporary_, tokens, {branch_, Combine::kAdd});
}

void StackRunner::finish(int tokens, Rows out) {
  normalize(stack_.final_norm, hidden_, tokens, {out});
}

void StackRunner::project(int first_token, int tokens, Rows logits, const TopK* top) {
  Rows x = hidden_.from_row(first_token);
  const Norm* norm = &stack_.final_norm;
  if (const auto& transform = stack_.head->transform) {
    Linear transformed = linear_of(transform->projection, x, wide_, tokens, *norm);
    transformed.activation = transform->activation;
    backend_.linear(transformed);
    x = wide_;
    norm = &transform->norm;
  }
  Linear head = linear_of(stack_.head->projection, x, logits, tokens, *norm);
  head.scale = stack_.head->scale;
  head.cap = stack_.head->cap;
  ranks_.project(head, stack_.vocabulary(), top);
}

MemoryWriter::MemoryWriter(Backend& backend, const Stack& decoder, int max_tokens)
    : backend_(backend), attentions_(decoder.attentions()) {
  int width = 0;
  for (const Attention* a : attentions_) width = std::max(width, a->cache_width());
  memory_ =
      backend.block_for([&](Arena& arena) { keys_ = take_rows(arena, max_tokens, 2 * width); });
  values_ = keys_.from_column(width);
}

void MemoryWriter::write(Rows memory, int tokens, const int32_t* sequence, const int32_t* index,
                         const std::vector<KeyValues>& caches) {
  for (size_t i = 0; i < attentions_.size(); ++i) {
    if (!attentions_[i]->cross) continue;
    backend_.linear(linear_of(attentions_[i]->inputs[1], memory, keys_, tokens));
    backend_.linear(linear_of(attentions_[i]->inputs[2], memory, values_, tokens));
    backend_.append({.keys = keys_,
                     .values = values_,
                     .rows = tokens,
                     .sequence = sequence,
                     .position = index,
                     .cache = caches[i]});
  }
}

}  // namespace pf
