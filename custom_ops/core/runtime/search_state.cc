#include "core/runtime/search_state.h"

#include <algorithm>
#include <numeric>

namespace pf {
namespace {

// The beams [first, first + count), best first.
std::vector<int> by_score(const Hypothesis* hypotheses, int first, int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), first);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return hypotheses[a].score > hypotheses[b].score; });
  return order;
}

Search lay_out_carried(const GenerationRequest& r, Arena& arena) {
  Search s{};
  s.options = r.options;
  s.sentences = r.sources.sentences();
  const int beams = s.total_beams(), new_tokens = s.options.max_new_tokens;
  s.progress = arena.take<Progress>({1});
  s.sentence = arena.take<Sentence>({s.sentences});
  s.live = arena.take<Hypothesis>({beams});
  s.history = arena.take<int32_t>({beams, s.options.max_length});
  s.ancestry = arena.take<int32_t>({beams, s.options.max_length});
  s.log_probabilities = arena.take<float>({beams, new_tokens});
  s.finished = arena.take<Hypothesis>({beams});
  s.finished_heap = arena.take<uint64_t>({beams});
  s.finished_tokens =
      arena.take<TokenEntry>({s.options.rule == BeamRule::kV1 ? 0 : beams, new_tokens});
  return s;
}

// Why a hypothesis of the finished sentence b ended. `ids` are its new tokens.
pf_finish_reason finish_reason(const GenerationRequest& r, int b, const Hypothesis& hypothesis,
                               const int32_t* ids) {
  if (!hypothesis.ended) return PF_FINISH_LENGTH;
  const int last = ids[hypothesis.length - 1];
  // The model had no choice in an end token that the limit forced.
  if (last == r.options.last_id && hypothesis.length == r.sentences[b].max_new_tokens) {
    return PF_FINISH_LENGTH;
  }
  for (int at = r.options.end_ids.first; at < r.options.end_ids.last; at += 2) {
    if (r.words[at + 1] == last) return PF_FINISH_END;
  }
  return PF_FINISH_STOP;
}

}  // namespace

void write_limits(Backend& backend, const GenerationRequest& r) {
  std::vector<int32_t> limits;
  for (const SentenceOptions& own : r.sentences) limits.push_back(own.max_new_tokens);
  backend.write_output(PF_LENGTHS, tensor_like(PF_INT32, {r.sources.sentences()}), limits);
  // Paddle wants every output of an op, so the others get one unset element.
  for (int output : {PF_IDS, PF_SCORES, PF_RUNNING, PF_LOG_PROBABILITIES}) {
    backend.allocate(output, tensor_like(PF_INT32, {1}));
  }
}

Search lay_out_search(const GenerationRequest& r, Arena& arena) {
  Search s = lay_out_carried(r, arena);
  const int beams = s.total_beams(), candidates = s.options.candidates;
  for (int32_t** column : {&s.rows.token, &s.rows.slot, &s.rows.position, &s.rows.height_offset,
                           &s.rows.width_offset, &s.rows.type, &s.rows.beam, &s.rows.visible,
                           &s.rows.memory_start, &s.rows.memory_length, &s.row_of}) {
    *column = arena.take<int32_t>({beams});
  }
  s.rows.draw = arena.take<Draw>({beams});
  s.rows.floor = arena.take<float>({beams});
  s.top_ids = arena.take<int32_t>({beams, candidates});
  s.top_values = arena.take<float>({beams, candidates});
  s.log_sum_exp = arena.take<float>({beams});
  s.candidate_keys = arena.take<uint64_t>({beams, candidates});
  s.candidate_count = arena.take<int32_t>({s.sentences});
  s.best = arena.take<Hypothesis>({s.sentences, candidates});
  s.penalised = arena.take<float>({beams, s.options.max_length});
  s.inherited = arena.take<TokenEntry>({beams, s.options.max_new_tokens});
  return s;
}

void upload_options(Backend& backend, const GenerationRequest& r, Search& s) {
  s.sentence_options = backend.upload(r.sentences);
  s.words = backend.upload(r.words);
  s.token_texts = r.token_texts;
  if (s.options.forced_words == 0) return;
  s.matches = backend.temporary<WordMatch>(product({s.total_beams(), s.options.forced_words}));
  s.banked = backend.temporary<BankedCandidate>(s.sentences * s.banked_per_sentence());
  s.banked_keys = backend.temporary<uint64_t>(s.sentences * s.banked_per_sentence());
}

HostSearch::HostSearch(Backend& backend, const GenerationRequest& request, const Search& search)
    : backend_(backend), request_(request), device_(search.progress) {
  Arena measure;
  lay_out_carried(request, measure);
  image_.resize(measure.used());
  Arena arena(image_.data());
  host_ = lay_out_carried(request, arena);
  for (int b = 0; b < host_.sentences; ++b) host_.sentence[b].done = 1;
}

void HostSearch::download() { backend_.copy_to_host(image_.data(), device_, image_.size()); }
void HostSearch::upload() const { backend_.copy_to_device(device_, image_.data(), image_.size()); }

void HostSearch::start(int b) {
  const Sources& sources = request_.sources;
  const auto [prompt, length] = sources.prompt(b);
  progress().running += host_.sentence[b].done;
  host_.sentence[b] = {.seed = request_.seeds.empty() ? 0 : request_.seeds[b],
                       .memory_start = sources.memory_start(b),
                       .memory_length = sources.memory_length(b),
                       .prompt_length = length,
                       .first_seen = sources.has_embedded_prompts() ? length : 0,
                       .continuation = sources.continuation(b)};
  // Only the first beam is alive, and its cache holds the prompt for them all.
  const int first = b * host_.options.beams;
  for (int beam = first; beam < first + host_.options.beams; ++beam) {
    host_.live[beam] = host_.finished[beam] = {};
    std::copy_n(prompt, length, host_.history_of(beam));
    std::fill_n(host_.ancestry_of(beam), length, first);
  }
  host_.live[first].score = 0;
  host_.live[first].token = prompt[length - 1];
}

void HostSearch::write_outputs() const {
  const Search& s = host_;
  const int beams = s.options.beams, returned = s.options.returned;
  struct Chosen {
    int beam;
    bool finished;
  };
  // Finished hypotheses come first. If they are too few, each later rank takes the live
  // hypothesis of that same rank, as in PaddleNLP.
  std::vector<Chosen> chosen;
  std::vector<int32_t> lengths, running;
  std::vector<float> scores;
  for (int b = 0; b < s.sentences; ++b) {
    const std::vector<int> finished = by_score(s.finished, b * beams, s.sentence[b].finished);
    const std::vector<int> live = by_score(s.live, b * beams, beams);
    for (int rank = 0; rank < returned; ++rank) {
      const bool is_finished = rank < s.sentence[b].finished;
      chosen.push_back({is_finished ? finished[rank] : live[rank], is_finished});
      const Hypothesis& hypothesis = (is_finished ? s.finished : s.live)[chosen.back().beam];
      lengths.push_back(hypothesis.length);
      scores.push_back(hypothesis.score /
                       (s.options.mean_scores ? std::max(hypothesis.length, 1) : 1));
    }
    running.push_back(!s.sentence[b].done);
  }

  const int64_t longest = lengths.empty() ? 0 : *std::max_element(lengths.begin(), lengths.end());
  std::vector<int32_t> ids(lengths.size() * longest, s.options.fill_id);
  std::vector<float> log_probabilities(ids.size());
  std::vector<int32_t> reasons(lengths.size(), PF_UNFINISHED);
  for (size_t i = 0; i < lengths.size(); ++i) {
    const auto [beam, finished] = chosen[i];
    const int prompt = s.sentence[beam / beams].prompt_length;
    for (int t = 0; t < lengths[i]; ++t) {
      const TokenEntry entry =
          finished ? s.finished_tokens[s.token_index(beam, t)] : s.entry(beam, prompt, t);
      ids[i * longest + t] = entry.token;
      log_probabilities[i * longest + t] = entry.log_probability;
    }
    if (const int b = beam / beams; !running[b]) {
      const Hypothesis& hypothesis = (finished ? s.finished : s.live)[beam];
      reasons[i] = finish_reason(request_, b, hypothesis, ids.data() + i * longest);
    }
  }
  const auto write = [&](int output, int dtype, Shape shape, const auto& values) {
    backend_.write_output(output, tensor_like(dtype, shape), values);
  };
  write(PF_IDS, PF_INT32, {s.sentences, returned, longest}, ids);
  write(PF_LENGTHS, PF_INT32, {s.sentences, returned}, lengths);
  write(PF_SCORES, PF_FLOAT32, {s.sentences, returned}, scores);
  if (request_.finish_reasons) {
    write(PF_RUNNING, PF_INT32, {s.sentences, returned}, reasons);
  } else {
    write(PF_RUNNING, PF_INT32, {s.sentences}, running);
  }
  write(PF_LOG_PROBABILITIES, PF_FLOAT32, {s.sentences, returned, longest}, log_probabilities);
}

}  // namespace pf
