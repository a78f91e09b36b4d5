#include "core/stack.h"

#include <algorithm>

namespace pf {
namespace {

Linear linear_of(const Projection& projection, Rows x, Rows y, int rows, const Norm& norm = {},
                 Combine combine = Combine::kStore) {
  return {x, y, rows, norm, projection.weight, projection.bias, 1, Activation::kNone, combine};
}

Rows buffer(Backend& backend, int rows, int64_t stride) {
  return {backend.temporary<float>(product({rows, stride})), stride};
}

}  // namespace

KeyValues float32_cache(const Attention& a, float* keys, float* values, int64_t sequence_stride,
                        int64_t head_stride, int64_t position_stride) {
  const auto plane = [&](float* data) {
    return Plane{data, sequence_stride, head_stride, position_stride, a.head_size, 0};
  };
  return {plane(keys), plane(values), PF_FLOAT32, a.cache_heads, a.head_size};
}

StackRunner::StackRunner(Backend& backend, const Stack& stack, int max_rows)
    : backend_(backend), stack_(stack) {
  int wide = 0, attended = 0;
  for (const Sublayer& sublayer : stack.sublayers) {
    if (const auto* a = std::get_if<Attention>(&sublayer.body)) {
      wide = std::max(wide, a->query_width() + 2 * a->cache_width());
      attended = std::max(attended, a->query_width());
    } else {
      wide = std::max(wide, std::get<FeedForward>(sublayer.body).up.weight.out);
    }
  }
  hidden_ = buffer(backend, max_rows, stack.width);
  wide_ = buffer(backend, max_rows, round_up(wide, kPanel) + kStridePadding);
  attended_ = buffer(backend, max_rows, attended);
}

void StackRunner::embed(const int32_t* tokens, const Pass& pass) {
  const Embedding& e = *stack_.embedding;
  backend_.embed(
      {hidden_, pass.rows, tokens, pass.position, e.table, e.scale, e.zero_id, e.positions});
  if (e.norm.kind != NormKind::kNone) {
    backend_.normalize({hidden_, hidden_, pass.rows, stack_.width, e.norm});
  }
}

void StackRunner::run(const Pass& pass) {
  const KeyValues* cache = pass.caches.empty() ? nullptr : pass.caches.data();
  for (const Sublayer& sublayer : stack_.sublayers) {
    if (const auto* attention = std::get_if<Attention>(&sublayer.body)) {
      attend(*attention, sublayer.before, pass, cache);
      if (cache) ++cache;
    } else {
      feed_forward(std::get<FeedForward>(sublayer.body), sublayer.before, pass.rows);
    }
    if (sublayer.after.kind != NormKind::kNone) {
      backend_.normalize({hidden_, hidden_, pass.rows, stack_.width, sublayer.after});
    }
  }
}

void StackRunner::attend(const Attention& a, const Norm& norm, const Pass& pass,
                         const KeyValues* cache) {
  Rows part = wide_;
  for (size_t i = 0; i < (a.cross ? 1 : a.inputs.size()); ++i) {
    backend_.linear(linear_of(a.inputs[i], hidden_, part, pass.rows, norm));
    part = part.from_column(a.inputs[i].weight.out);
  }
  const Rows keys = wide_.from_column(a.query_width());
  const Rows values = keys.from_column(a.cache_width());
  if (cache && !a.cross) {
    backend_.append({keys, values, pass.rows, pass.self.sequence, pass.position, *cache});
  }
  const KeyValues source =
      cache ? *cache
            : float32_cache(a, keys.data, values.data, keys.stride, a.head_size, keys.stride);
  backend_.attend({wide_, attended_, pass.rows, a.heads, a.scale, source,
                   a.cross ? pass.memory : pass.self, pass.position, a.bias});
  backend_.linear(linear_of(a.out, attended_, hidden_, pass.rows, {}, Combine::kAdd));
}

void StackRunner::feed_forward(const FeedForward& f, const Norm& norm, int rows) {
  Linear up = linear_of(f.up, hidden_, wide_, rows, norm);
  up.activation = f.activation;
  backend_.linear(up);
  if (f.gate) backend_.linear(linear_of(*f.gate, hidden_, wide_, rows, norm, Combine::kMultiply));
  backend_.linear(linear_of(f.down, wide_, hidden_, rows, {}, Combine::kAdd));
}

void StackRunner::finish(int rows, Rows out) {
  backend_.normalize({hidden_, out, rows, stack_.width, stack_.final_norm});
}

void StackRunner::project(int rows, Rows logits) {
  Linear head = linear_of(stack_.head->projection, hidden_, logits, rows, stack_.final_norm);
  head.scale = stack_.head->scale;
  backend_.linear(head);
}

void fill_memory_caches(Backend& backend, const Stack& stack, Rows memory, int rows,
                        const int32_t* sequence, const int32_t* position,
                        const std::vector<KeyValues>& caches) {
  const std::vector<const Attention*> attentions = stack.attentions();
  int width = 0;
  for (const Attention* a : attentions) width = std::max(width, a->cache_width());
  const Rows keys = buffer(backend, rows, 2 * width);
  const Rows values = keys.from_column(width);
  for (size_t i = 0; i < attentions.size(); ++i) {
    if (!attentions[i]->cross) continue;
    backend.linear(linear_of(attentions[i]->inputs[1], memory, keys, rows));
    backend.linear(linear_of(attentions[i]->inputs[2], memory, values, rows));
    backend.append({keys, values, rows, sequence, position, caches[i]});
  }
}

}  // namespace pf
