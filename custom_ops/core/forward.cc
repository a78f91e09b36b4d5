// pf_forward: one pass of a stack over dense hidden states, with the caller's caches.
#include <algorithm>

#include "core/entries.h"
#include "core/stack.h"
#include "core/views.h"

namespace pf {
namespace {

struct Caches {
  std::vector<KeyValues> list;
  std::optional<int> self_capacity, memory_capacity;
};

// The records after the first give one cache for each attention.
Caches view_caches(const Job& job, const std::vector<const Attention*>& attentions, int batch) {
  const size_t given = job.records.size() - 1;
  const bool cross =
      std::any_of(attentions.begin(), attentions.end(), [](const auto* a) { return a->cross; });
  require(given == attentions.size() || (given == 0 && !cross), "the request has ", given,
          " caches; the stack needs one for each of its ", attentions.size(), " attentions");
  Caches caches;
  for (size_t i = 0; i < given; ++i) {
    const Attention& a = *attentions[i];
    const CacheView view =
        view_cache(job.records[1 + i], job.inputs, batch, a.cache_heads, a.head_size);
    std::optional<int>& capacity = a.cross ? caches.memory_capacity : caches.self_capacity;
    require(capacity.value_or(view.capacity) == view.capacity, "one layer's cache has ",
            capacity.value_or(0), " positions and another's ", view.capacity,
            "; they must be equal");
    capacity = view.capacity;
    caches.list.push_back(view.cache);
  }
  return caches;
}

// The first cache position that the pass writes. Unless told, it writes the last ones.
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

}  // namespace

void forward(const Job& job) {
  Backend& backend = job.backend;
  Record& request = job.request();
  const std::vector<Stack> stacks = read_model(job.call, backend);
  const Stack& stack = stacks[0];
  require(stacks.size() == 1 && !stack.embedding && !stack.head,
          "a forward pass takes one stack, without embedding or head");

  const Tensor& input = request.tensor("hidden", job.inputs);
  require_float("the input", input);
  require_shape("the input", input, {kAny, kAny, stack.width});
  const int batch = checked_size("the batch", {input.shape[0]});
  const int tokens = checked_size("the length", {input.shape[1]});

  const std::vector<const Attention*> attentions = stack.attentions();
  const Caches caches = view_caches(job, attentions, batch);
  const int step = read_step(job, caches.self_capacity.value_or(tokens), tokens);
  const int memory_length = caches.memory_capacity.value_or(0);

  Pass pass;
  pass.rows = checked_size("batch x length", {batch, tokens});
  pass.caches = caches.list;
  pass.self.max_keys = step + tokens;
  pass.self.mask = read_mask(job, "self_mask", attentions, false, batch, tokens, step + tokens);
  pass.memory.max_keys = memory_length;
  pass.self.in_runs = pass.memory.in_runs = tokens >= 8;
  pass.memory.mask = read_mask(job, "memory_mask", attentions, true, batch, tokens, memory_length);
  const bool causal = request.flag("causal");
  const Tensor* memory = nullptr;
  std::vector<int32_t> memory_lengths(batch);
  if (caches.memory_capacity) {
    const Tensor* lengths = request.optional_tensor("memory_lengths", job.inputs);
    memory_lengths = read_lengths(backend, lengths, batch, memory_length);
    memory = request.optional_tensor("memory", job.inputs);
    if (memory) require_shape("the memory", *memory, {batch, memory_length, stack.memory_width});
  }
  job.require_all_read();

  void* output = backend.allocate(0, input);
  if (pass.rows == 0) return;

  // The memory's keys and values are computed at step 0 and read from the cache after it.
  if (memory && step == 0) {
    const int rows = checked_size("batch x memory length", {batch, memory_length});
    const Grid grid(batch, memory_length, 0);
    fill_memory_caches(backend, stack,
                       {backend.as_float32("the memory", *memory), stack.memory_width}, rows,
                       backend.upload(grid.entry), backend.upload(grid.position), pass.caches);
  }

  const Grid grid(batch, tokens, step);
  std::vector<int32_t> columns(4 * int64_t{pass.rows});  // Four arrays, uploaded at once.
  for (int r = 0; r < pass.rows; ++r) {
    columns[r] = grid.position[r];
    columns[pass.rows + r] = pass.caches.empty() ? grid.entry[r] * tokens : grid.entry[r];
    columns[2 * pass.rows + r] = causal ? grid.position[r] + 1 : step + tokens;
    columns[3 * pass.rows + r] = memory_lengths[grid.entry[r]];
  }
  pass.position = backend.upload(columns);
  pass.self.sequence = pass.memory.sequence = pass.position + pass.rows;
  pass.self.visible = pass.position + 2 * pass.rows;
  pass.memory.visible = pass.position + 3 * pass.rows;

  StackRunner runner(backend, stack, pass.rows);
  const Rows hidden = runner.hidden();
  const int64_t count = element_count(input);
  backend.convert({input.data, hidden.data, input.dtype, PF_FLOAT32, count});
  runner.run(pass);
  runner.finish(pass.rows, hidden);
  backend.convert({hidden.data, output, PF_FLOAT32, input.dtype, count});
}

}  // namespace pf
