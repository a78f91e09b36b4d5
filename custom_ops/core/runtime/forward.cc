// pf_forward: one pass of a stack over a dense batch, with the caller's caches.
#include <algorithm>
#include <numeric>

#include "core/cache/views.h"
#include "core/model/stack.h"
#include "core/runtime/job.h"

namespace pf {
namespace {

// The first place that the pass writes in the caches; by default the last places. The host must
// know the step, since step 0 also computes the memory's keys and values.
int read_step(const Job& job, int capacity, int tokens) {
  int64_t step = std::max(capacity - tokens, 0);
  if (const Tensor* tensor = job.request().optional_tensor("step_tensor", job.inputs)) {
    require(element_count(*tensor) == 1, "step is ", *tensor, "; it must hold one number");
    step = job.backend.download_integers("step", *tensor)[0];
  } else {
    step = job.request().integer("step", 0, kMaxSize, step);
  }
  require(step >= 0 && step <= capacity - tokens, "step is ", step, ", but ", tokens,
          " new position(s) from there must fit the cache's ", capacity);
  return static_cast<int>(step);
}

// A mask with a head axis must fit every attention that it is added to.
Mask read_mask(const Job& job, const char* key, const std::vector<const Attention*>& attentions,
               bool cross, int batch, int queries, int keys) {
  Mask mask;
  for (const Attention* a : attentions) {
    if (a->cross != cross || (mask.data && mask.head_stride == 0)) continue;
    const Tensor* tensor = job.request().optional_tensor(key, job.inputs);
    mask = view_mask(job.backend, key, tensor, batch, a->heads, queries, keys);
  }
  return mask;
}

// Reads a tensor of the shape [T] or [B, T] as one number in [0, limit) for each token.
std::vector<int32_t> read_per_token(const Job& job, const char* key, int batch, int tokens,
                                    int limit) {
  const Tensor& tensor = job.request().tensor(key, job.inputs);
  if (!has_shape(tensor, {tokens})) require_shape(key, tensor, {batch, tokens});
  const std::vector<int64_t> given = job.backend.download_integers(key, tensor);
  for (int64_t value : given) {
    require(value >= 0 && value < limit, key, " holds ", value, "; they go from 0 to ", limit - 1);
  }
  std::vector<int32_t> values(int64_t{batch} * tokens);
  for (size_t r = 0; r < values.size(); ++r) values[r] = given[r % given.size()];
  return values;
}

// The place that each token writes, and how many keys each row of the batch may see.
struct Placement {
  std::vector<int32_t> index;  // Per token.
  std::vector<int32_t> keys;   // Per row.
  int max_keys;
  bool first_step;
};

Placement place_tokens(const Job& job, const Caches& caches, int batch, int tokens) {
  Record& request = job.request();
  if (!caches.self_capacity || !request.has("places")) {
    const int step = read_step(job, caches.self_capacity.value_or(tokens), tokens);
    return {.index = TokenGrid(batch, tokens, step).position,
            .keys = std::vector(batch, step + tokens),
            .max_keys = step + tokens,
            .first_step = step == 0};
  }
  const int capacity = *caches.self_capacity;
  Placement p{.index = read_per_token(job, "places", batch, tokens, capacity),
              .keys = std::vector(batch, 1),
              .max_keys = 1,
              .first_step = true};
  for (int b = 0; b < batch && tokens > 0; ++b) {
    std::vector<int32_t> own(&p.index[b * tokens], &p.index[b * tokens] + tokens);
    std::sort(own.begin(), own.end());
    const auto twice = std::adjacent_find(own.begin(), own.end());
    if (twice != own.end())
      fail(PF_INVALID, "row ", b, " writes cache position ", *twice, " twice");
    p.keys[b] = own.back() + 1;
    p.max_keys = std::max(p.max_keys, p.keys[b]);
  }
  const Tensor* mask = request.optional_tensor("self_mask", job.inputs);
  if (const int64_t keys = mask && mask->rank > 0 ? mask->shape[mask->rank - 1] : 1; keys != 1) {
    require(keys >= p.max_keys && keys <= capacity, "the mask covers ", keys,
            " keys; it must cover from ", p.max_keys, " to the cache's ", capacity);
    p.max_keys = static_cast<int>(keys);
    p.keys.assign(batch, p.max_keys);
  }
  return p;
}

// A download would wait for a GPU's whole stream, so there the host checks the values only at the
// first step. After that, the `apply_lengths` kernel deals with a bad one.
void check_lengths(Backend& backend, const std::string& noun, const Tensor* lengths, int batch,
                   int max_keys, bool first_step) {
  if (lengths && !first_step && !backend.is_host()) return require_lengths(noun, *lengths, batch);
  read_lengths(backend, noun, lengths, batch, max_keys);
}

std::vector<int32_t> read_positions(const Job& job, const Stack& stack, const Placement& placement,
                                    int batch, int tokens) {
  const int limit = stack.embedding ? stack.embedding->max_positions : kMaxSize;
  if (job.request().has("positions")) return read_per_token(job, "positions", batch, tokens, limit);
  for (int index : placement.index) {
    require(index < limit, "a token is at position ", index, "; the model has positions for ",
            limit);
  }
  return placement.index;
}

// The indices that the embedding looks up: the caller's ids, or else the rows of its vectors.
std::vector<int32_t> read_tokens(const Job& job, const Stack& stack, const Tensor& input) {
  std::vector<int32_t> tokens(input.shape[0] * input.shape[1]);
  // The ids of given vectors follow the vocabulary.
  const bool vectors = input.rank == 3 && stack.embedding;
  std::iota(tokens.begin(), tokens.end(), vectors ? stack.embedding->vocabulary : 0);
  if (input.rank == 3) return tokens;
  const std::vector<int64_t> ids = job.backend.download_integers("tokens", input);
  for (int32_t& at : tokens) {
    require_token(ids[at], stack.embedding->vocabulary, "token", at / input.shape[1],
                  at % input.shape[1]);
    at = static_cast<int32_t>(ids[at]);
  }
  return tokens;
}

const Tensor& read_input(const Job& job, const Stack& stack) {
  if (stack.embedding && job.request().has("tokens")) {
    const Tensor& tokens = job.request().tensor("tokens", job.inputs);
    require_shape("tokens", tokens, {kAny, kAny});
    return tokens;
  }
  const Tensor& hidden = job.request().tensor("hidden", job.inputs);
  require_float("the input", hidden);
  require_shape("the input", hidden, {kAny, kAny, stack.width});
  // A graph infers the output's dtype from the input's alone.
  require(!stack.head || hidden.dtype == PF_FLOAT32, "the input is ", hidden,
          "; for logits it must be float32");
  return hidden;
}

}  // namespace

void forward(const Job& job) {
  Backend& backend = job.backend;
  Record& request = job.request();
  const std::vector<Stack> stacks = read_model(job.call, backend);
  const Stack& stack = stacks[0];
  require(stacks.size() == 1, "a forward pass takes one stack, not an encoder and a decoder");

  const Tensor& input = read_input(job, stack);
  const int batch = checked_size("the batch", {input.shape[0]});
  const int tokens = checked_size("the length", {input.shape[1]});
  Limit::source().check(tokens, "the input has ", tokens, " positions");
  Pass pass;
  pass.tokens = checked_size("batch x length", {batch, tokens});

  const std::vector<const Attention*> attentions = stack.attentions();
  const Caches caches = view_caches(job.records, job.inputs, attentions, batch);
  require(caches.memory_capacity || !stack.reads_memory(), "cross-attention needs caches");
  Placement placement = place_tokens(job, caches, batch, tokens);
  const int keys = placement.max_keys, memory_length = caches.memory_capacity.value_or(0);
  const Tensor* lengths = request.optional_tensor("lengths", job.inputs);
  if (lengths) {
    check_lengths(backend, "length", lengths, batch, keys, placement.first_step);
    placement.keys.assign(batch, keys);
  }
  const std::vector<int32_t> positions = read_positions(job, stack, placement, batch, tokens);
  const std::vector<int32_t> ids = read_tokens(job, stack, input);

  pass.caches = caches.list;
  pass.self.max_keys = keys;
  pass.self.mask = read_mask(job, "self_mask", attentions, false, batch, tokens, keys);
  pass.self.one_token_per_sequence = tokens == 1;
  pass.memory.max_keys = memory_length;
  pass.self.is_prefill = pass.memory.is_prefill = tokens >= 8;
  pass.memory.mask = read_mask(job, "memory_mask", attentions, true, batch, tokens, memory_length);
  const bool causal = request.flag("causal");
  const Tensor *memory = nullptr, *memory_lengths = nullptr;
  if (caches.memory_capacity) {
    memory_lengths = request.optional_tensor("memory_lengths", job.inputs);
    check_lengths(backend, "memory length", memory_lengths, batch, memory_length,
                  placement.first_step);
    memory = request.optional_tensor("memory", job.inputs);
    if (memory) require_shape("the memory", *memory, {batch, memory_length, stack.memory_width});
  }
  job.require_all_read();

  const int dtype = input.rank == 3 ? input.dtype : PF_FLOAT32;
  const int width = stack.head ? stack.vocabulary() : stack.width;
  void* output = backend.allocate(0, tensor_like(dtype, {batch, tokens, width}));
  if (pass.tokens == 0) return;

  // The memory's keys and values are computed at step 0 and read from the cache after it.
  if (memory && placement.first_step) {
    const int rows = checked_size("batch x memory length", {batch, memory_length});
    const TokenGrid grid(batch, memory_length, 0);
    MemoryWriter(backend, stack, rows)
        .write({backend.as_float32("the memory", *memory), stack.memory_width}, rows,
               backend.upload(grid.row), backend.upload(grid.position), pass.caches);
  }

  PassTable table;
  for (int r = 0; r < pass.tokens; ++r) {
    const int b = r / tokens, index = placement.index[r];
    table.add({.id = ids[r],
               .index = index,
               .place = {.position = positions[r]},
               .sequence = pass.caches.empty() ? b * tokens : b,
               .visible = std::min(placement.keys[b], causal ? index + 1 : keys),
               .memory_sequence = b,
               .memory_visible = memory_length,
               .queue_position = r % tokens});
  }
  for (int b = 0; b < batch; ++b) pass.micro_batch_starts.push_back(b * tokens);
  const int32_t* looked_up = table.upload(backend, pass);

  StackRunner runner(backend, stack, pass.tokens);
  const Rows hidden = runner.hidden();
  const int64_t count = int64_t{pass.tokens} * stack.width;
  if (stack.embedding) {
    runner.embed(looked_up, pass, input.rank == 3 ? backend.as_float32("hidden", input) : nullptr);
  } else {
    backend.convert({.from = input.data,
                     .to = hidden.data,
                     .from_dtype = input.dtype,
                     .to_dtype = PF_FLOAT32,
                     .count = count});
  }
  const auto apply_lengths = [&](VisibleKeys& visible, const Tensor& given) {
    int32_t* shortened = backend.temporary<int32_t>(pass.tokens);
    backend.apply_lengths({.x = hidden,
                           .rows = pass.tokens,
                           .width = stack.width,
                           .tokens = tokens,
                           .max_keys = visible.max_keys,
                           .lengths = given.data,
                           .dtype = given.dtype,
                           .visible = visible.count,
                           .shortened = shortened});
    visible.count = shortened;
  };
  if (lengths) apply_lengths(pass.self, *lengths);
  if (memory_lengths) apply_lengths(pass.memory, *memory_lengths);
  runner.run(pass);
  if (stack.head) return runner.project(0, pass.tokens, {static_cast<float*>(output), width});
  runner.finish(pass.tokens, hidden);
  backend.convert({.from = hidden.data,
                   .to = output,
                   .from_dtype = PF_FLOAT32,
                   .to_dtype = dtype,
                   .count = count});
}

}  // namespace pf
