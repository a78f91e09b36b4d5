#include "core/generation_request.h"

#include <algorithm>

#include "core/search_rules.h"
#include "core/views.h"

namespace pf {
namespace {

// A step compares beams x offers candidates with each other.
constexpr int kMaxBeams = 1024;
constexpr int kMaxEndIds = 64;
constexpr int kMaxNewTokens = 1 << 20;

// A token is kept if the mask says so or, without a mask, if it is not the pad id.
Sources pack_sources(const Job& job, const Embedding& embedding) {
  const Tensor& source = job.request().tensor("source", job.inputs);
  require_shape("the source", source, {kAny, kAny});
  Sources s;
  const int batch = checked_size("the batch", {source.shape[0]});
  s.width = checked_size("the source length", {source.shape[1]});
  checked_size("batch x source length", {batch, s.width});
  const std::vector<int64_t> ids = job.backend.download_integers("the source", source);
  std::vector<int64_t> keep(ids.size(), 1);
  if (const Tensor* mask = job.request().optional_tensor("source_mask", job.inputs)) {
    require_shape("attention_mask", *mask, {batch, s.width});
    keep = job.backend.download_integers("attention_mask", *mask);
  } else if (job.request().has("pad_id")) {
    const int pad_id = job.request().integer("pad_id", 0, kMaxSize);
    std::transform(ids.begin(), ids.end(), keep.begin(), [&](int64_t id) { return id != pad_id; });
  }

  for (int b = 0, at = 0; b < batch; ++b) {
    const int start = s.rows();
    for (int t = 0; t < s.width; ++t, ++at) {
      require(keep[at] == 0 || keep[at] == 1, "attention_mask holds ", keep[at], " at row ", b,
              "; it must hold only 0 and 1");
      if (!keep[at]) continue;
      require_token(ids[at], embedding.table.out, "source", b, t);
      s.tokens.push_back(static_cast<int32_t>(ids[at]));
      s.first_row.push_back(start);
      s.position.push_back(s.rows() - start);
    }
    const int length = s.rows() - start;
    require(length > 0, "source row ", b,
            " is empty or all padding; a row needs at least one token");
    require(length <= embedding.max_positions, "source row ", b, " has ", length,
            " tokens; the model has positions for ", embedding.max_positions);
    s.start.push_back(start);
    s.length.push_back(length);
  }
  return s;
}

Sources view_memory(const Job& job, const Stack& decoder) {
  Sources s;
  s.memory = &job.request().tensor("memory", job.inputs);
  require_float("the encoder output", *s.memory);
  require_shape("the encoder output", *s.memory, {kAny, kAny, decoder.memory_width});
  const int batch = checked_size("the batch", {s.memory->shape[0]});
  s.width = checked_size("the source length", {s.memory->shape[1]});
  checked_size("batch x source length", {batch, s.width});
  const Tensor* lengths = job.request().optional_tensor("memory_lengths", job.inputs);
  s.length = read_lengths(job.backend, "memory length", lengths, batch, s.width);
  const Grid grid(batch, s.width, 0);
  s.position = grid.position;
  for (int b : grid.entry) s.first_row.push_back(b * s.width);
  for (int b = 0; b < batch; ++b) s.start.push_back(b * s.width);
  return s;
}

std::vector<int32_t> read_words(Record& request, const char* key, int vocabulary) {
  const std::vector<int32_t> words = request.integers(key, 0, kMaxSize);
  for (size_t at = 0; at < words.size(); at += 1 + words[at]) {
    require(words[at] > 0 && at + words[at] < words.size(), key, " has an empty or cut-off word");
    for (int i = 1; i <= words[at]; ++i) {
      require(words[at + i] < vocabulary, key, " holds the id ", words[at + i],
              "; ids go from 0 to ", vocabulary - 1);
    }
  }
  return words;
}

void read_sampling(Record& request, SearchOptions& o) {
  require(o.rule == BeamRule::kV1 && o.beams == 1, "sampling takes one beam, not ", o.beams);
  o.temperature = request.real("temperature", 1);
  o.top_p = request.real("top_p", 1);
  o.top_k = request.integer("top_k", 0, kMaxSize, 0);
  require(o.temperature > 0, "temperature is ", o.temperature, "; it must be above 0");
  require(o.top_p > 0 && o.top_p <= 1, "top_p is ", o.top_p, "; it must be above 0 and at most 1");
}

SearchOptions read_options(Record& request, const Stack& decoder, int source_width, int end_count) {
  SearchOptions o{};
  o.vocabulary = decoder.head->projection.weight.out;
  const int top_id = o.vocabulary - 1;
  o.rule = request.choice<BeamRule>("rule", {"v1", "v2", "hugging_face"});
  o.beams = request.integer("beams", 1, kMaxBeams, 1);
  // Enough that K offers remain when every beam's end tokens are among the best.
  o.offers = o.beams * (o.rule == BeamRule::kV1 ? 1 : 1 + std::max(end_count, 1));

  const bool relative = request.flag("relative_length");
  o.max_new_tokens = request.integer("max_new_tokens", relative ? 0 : 1, kMaxNewTokens);
  const int positions = decoder.embedding->max_positions;
  require(o.max_new_tokens <= positions, "the output limit is ", o.max_new_tokens,
          " tokens; the model has positions for ", positions);
  // PaddleNLP's default sizes put any relative limit past the table, which few outputs reach.
  if (relative)
    o.max_new_tokens = std::min(o.max_new_tokens + std::max(source_width, 1), positions);
  o.min_new_tokens = request.integer("min_new_tokens", 0, kMaxNewTokens, 0);

  o.start_id = request.integer("start_id", 0, top_id);
  o.fill_id = request.integer("fill_id", 0, top_id);
  o.first_id = request.integer("first_id", 0, top_id, -1);
  o.last_id = request.integer("last_id", 0, top_id, -1);
  o.length_penalty = request.real("length_penalty", 0);
  o.diversity_rate = request.real("diversity_rate", 0);
  if (request.has("early_stopping")) {
    o.early_stopping = request.choice<EarlyStopping>("early_stopping", {"0", "1", "never"});
  }
  o.repetition_penalty = request.real("repetition_penalty", 1);
  require(o.repetition_penalty > 0, "repetition_penalty is ", o.repetition_penalty,
          "; it must be above 0");
  o.presence_penalty = request.real("presence_penalty", 0);
  o.no_repeat_ngram_size = request.integer("no_repeat_ngram_size", 0, kMaxNewTokens, 0);
  o.renormalize = request.flag("renormalize");
  o.sample = request.flag("sample");
  if (o.sample) read_sampling(request, o);
  return o;
}

// A row's prefix ends before its trailing pads.
void read_prefix(const Job& job, GenerationRequest& r) {
  const Tensor* prefix = job.request().optional_tensor("prefix", job.inputs);
  if (!prefix) return;
  const int pad_id = job.request().integer("prefix_pad_id", -1, kMaxSize);
  require_shape("the forced prefix", *prefix, {r.sources.sentences(), kAny});
  r.prefix_width = checked_size("the forced prefix", {prefix->shape[1]});
  const std::vector<int64_t> ids = job.backend.download_integers("the forced prefix", *prefix);
  for (int b = 0; b < r.sources.sentences(); ++b) {
    const int64_t* row = ids.data() + int64_t{b} * r.prefix_width;
    int length = r.prefix_width;
    while (length > 0 && row[length - 1] == pad_id) --length;
    require(length <= r.options.max_new_tokens, "the forced prefix of row ", b, " has ", length,
            " tokens; the output limit is ", r.options.max_new_tokens);
    for (int t = 0; t < length; ++t) require_token(row[t], r.options.vocabulary, "prefix", b, t);
    r.sentences[b].prefix_length = length;
  }
  r.prefix.assign(ids.begin(), ids.end());
}

// A scalar seed gives every row another stream; with a seed per row, a row ignores its batch.
void read_seeds(const Job& job, std::vector<Sentence>& sentences) {
  const Tensor& tensor = job.request().tensor("seeds", job.inputs);
  const bool per_row = job.request().flag("seed_per_row");
  require_shape("the seeds", tensor, {per_row ? static_cast<int64_t>(sentences.size()) : 1});
  const std::vector<int64_t> seeds = job.backend.download_integers("the seeds", tensor);
  for (size_t b = 0; b < sentences.size(); ++b) {
    sentences[b].seed = per_row ? random_word(seeds[b], 0) : random_word(seeds[0], b);
  }
}

}  // namespace

GenerationRequest read_generation_request(const Job& job, const std::vector<Stack>& stacks) {
  const Stack& decoder = stacks.back();
  require(decoder.embedding && decoder.head, "generation needs an embedding and a head");
  const int vocabulary = decoder.head->projection.weight.out;
  require(decoder.embedding->table.out >= vocabulary, "the head has ", vocabulary,
          " tokens, but the embedding only ", decoder.embedding->table.out);

  Record& request = job.request();
  GenerationRequest r;
  if (stacks.size() == 2) {
    const Stack& encoder = stacks[0];
    require(encoder.embedding && !encoder.head && encoder.width == decoder.memory_width,
            "the encoder needs an embedding, no head, and the decoder's memory width");
    for (const Attention* a : encoder.attentions()) {
      require(!a->cross, "the encoder cannot have cross-attention");
    }
    r.sources = pack_sources(job, *encoder.embedding);
  } else {
    r.sources = view_memory(job, decoder);
  }

  const std::vector<int32_t> end_ids = request.integers("end_ids", 0, vocabulary - 1);
  require(end_ids.size() <= kMaxEndIds, "there are ", end_ids.size(), " end ids; at most ",
          kMaxEndIds, " are supported");
  for (int32_t id : end_ids) r.end_ids.insert(r.end_ids.end(), {1, id});
  r.bad_words = read_words(request, "bad_words", vocabulary);
  r.stop_words = read_words(request, "stop_words", vocabulary);
  r.options = read_options(request, decoder, r.sources.width, static_cast<int>(end_ids.size()));
  checked_size("batch x beams", {r.sources.sentences(), r.options.beams});
  r.returned = request.integer("returned", 1, r.options.beams, r.options.beams);

  for (int b = 0; b < r.sources.sentences(); ++b) {
    r.sentences.push_back({0, r.sources.start[b], r.sources.length[b], 0, 0, 0, 0});
  }
  read_prefix(job, r);
  if (r.options.sample) read_seeds(job, r.sentences);
  r.slice_ms = request.integer("slice_ms", 0, kMaxSize, -1);
  r.state = request.optional_tensor("state", job.inputs);
  job.require_all_read();
  return r;
}

}  // namespace pf
