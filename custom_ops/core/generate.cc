// pf_generate: the encoder, and the one generation loop.
#include "core/search_state.h"
#include "core/stack.h"

namespace pf {
namespace {

constexpr int kRunningOutput = 3, kStateOutput = 4;

// All that a step leaves for the next one. It lies in one block, which a paused caller keeps.
struct State {
  Search search;
  std::vector<KeyValues> caches;
};

State lay_out_state(const GenerationRequest& request, const Stack& decoder, Arena& arena) {
  State state{lay_out_search(request, arena), {}};
  for (const Attention* a : decoder.attentions()) {
    // Cross-attention: [head, source row, d], shared by the beams. Self-attention:
    // [position, head, slot, d], so memory for positions that are never reached stays untouched.
    const int64_t d = a->head_size;
    const int64_t head = d * (a->cross ? request.sources.rows() : state.search.slots());
    const int64_t all_heads = product({a->cache_heads, head}) + kStridePadding;
    const int positions = a->cross ? 1 : request.options.max_new_tokens;
    float* keys = arena.take<float>({positions, all_heads});
    float* values = arena.take<float>({positions, all_heads});
    state.caches.push_back(float32_cache(*a, keys, values, d, head, a->cross ? d : all_heads));
  }
  return state;
}

void encode(Backend& backend, const std::vector<Stack>& stacks, const Sources& sources,
            const std::vector<KeyValues>& caches) {
  Pass pass;
  pass.rows = sources.rows();
  pass.place = pass.position = backend.upload(sources.position);
  pass.self.sequence = backend.upload(sources.first_row);
  Rows memory;
  if (sources.memory) {
    memory = {backend.as_float32("the encoder output", *sources.memory),
              stacks.back().memory_width};
  } else {
    std::vector<int32_t> visible;
    for (int length : sources.length) {
      visible.insert(visible.end(), length, length);
      pass.self.max_keys = std::max(pass.self.max_keys, length);
    }
    pass.self.visible = backend.upload(visible);
    pass.self.in_runs = true;
    StackRunner encoder(backend, stacks[0], pass.rows);
    encoder.embed(backend.upload(sources.tokens), pass);
    encoder.run(pass);
    memory = encoder.hidden();
    encoder.finish(pass.rows, memory);
  }
  fill_memory_caches(backend, stacks.back(), memory, pass.rows, pass.self.sequence, pass.position,
                     caches);
}

// From logits to each row's offers.
void select_tokens(Backend& backend, const Search& s, Rows logits, int rows) {
  const SearchOptions& o = s.options;
  float* log_sum_exp = s.log_sum_exp;
  if (o.min_new_tokens > 0 || o.no_repeat_ngram_size > 0 || s.bad_words.size > 0 ||
      o.repetition_penalty != 1 || o.presence_penalty != 0) {
    if (s.edits_log_probabilities()) {
      backend.top_k({logits, rows, o.vocabulary, 0, nullptr, nullptr, log_sum_exp});
      if (!o.renormalize) log_sum_exp = nullptr;
    }
    backend.constrain(s, logits, rows);
  }
  if (o.sample) {
    backend.sample({logits, rows, o.vocabulary, o.temperature, o.top_p, o.top_k, s.rows.uniform,
                    s.top_ids, s.top_values, log_sum_exp});
  } else {
    backend.top_k({logits, rows, o.vocabulary, o.offers, s.top_ids, s.top_values, log_sum_exp});
  }
}

void decode(const Job& job, const GenerationRequest& request, const Stack& stack,
            const State& state) {
  Backend& backend = job.backend;
  const Search& s = state.search;
  const int limit = s.options.max_new_tokens;
  StackRunner decoder(backend, stack, s.slots());
  const int64_t logit_stride = round_up(s.options.vocabulary, kPanel);
  const Rows logits{backend.temporary<float>(product({s.slots(), logit_stride})), logit_stride};

  Pass pass;
  pass.place = pass.position = s.rows.position;
  pass.self = {s.rows.slot, s.rows.visible, limit, s.options.beams > 1 ? s.ancestry : nullptr, {}};
  pass.self.alone = true;
  pass.memory = {s.rows.memory_start, s.rows.memory_length, request.sources.width, nullptr, {}};
  pass.caches = state.caches;

  const auto step = [&] {
    pass.rows = backend.schedule(s);
    decoder.embed(s.rows.token, pass);
    decoder.run(pass);
    decoder.project(pass.rows, logits);
    select_tokens(backend, s, logits, pass.rows);
    backend.advance(s);
  };
  using Clock = std::chrono::steady_clock;
  const auto pause_at = request.slice_ms < 0
                            ? Clock::time_point::max()
                            : Clock::now() + std::chrono::milliseconds(request.slice_ms);
  const size_t signature = std::hash<std::string_view>()(job.call.model) + s.slots();
  backend.repeat({step, &s.progress->running, limit, pause_at, signature});
}

}  // namespace

void generate(const Job& job) {
  Backend& backend = job.backend;
  const std::vector<Stack> stacks = read_model(job.call, backend);
  const GenerationRequest request = read_generation_request(job, stacks);

  Arena measure;
  lay_out_state(request, stacks.back(), measure);
  const Tensor like = tensor_like(PF_UINT8, {measure.used()});
  if (request.state) {
    require(request.state->dtype == PF_UINT8 && has_shape(*request.state, {measure.used()}),
            "the state is ", *request.state, "; this request's is ", like);
  }
  const int home = request.slice_ms < 0 ? PF_SCRATCH : kStateOutput;
  Arena arena(request.state ? request.state->data : backend.allocate(home, like));
  const State state = lay_out_state(request, stacks.back(), arena);

  if (!request.state) start_search(backend, request, state.search);
  if (state.search.sentences > 0) {
    if (!request.state) encode(backend, stacks, request.sources, state.caches);
    decode(job, request, stacks.back(), state);
  }

  const Progress progress = backend.download(state.search.progress, 1)[0];
  if (progress.not_finite) {
    fail(PF_NOT_FINITE,
         "the logits are NaN or infinite: a weight or an input is not finite, or the options ban "
         "every token");
  }
  write_hypotheses(backend, state.search, request.returned);
  backend.write_output(kRunningOutput, tensor_like(PF_INT32, {1}), std::vector{progress.running});
  if (request.state || home == PF_SCRATCH)
    backend.allocate(kStateOutput, tensor_like(PF_UINT8, {1}));
}

}  // namespace pf
