#include "core/runtime/generation_request.h"

#include <algorithm>
#include <numeric>

#include "core/base/random.h"
#include "core/cache/views.h"

namespace pf {
namespace {

constexpr int kMaxEndIds = 64;

class Reader {
 public:
  Reader(const Job& job, const std::vector<Stack>& stacks)
      : job_(job), request_(job.request()), decoder_(stacks.back()) {
    r_.sources = read_sources(job, stacks);
    batch_ = r_.sources.sentences();
    r_.sentences.resize(batch_);
  }

  GenerationRequest read() {
    read_search();
    read_lengths();
    read_penalties();
    read_words();
    read_prefix();
    read_forced_words();
    if (o_.sample) read_sampling();
    require(job_.records.size() == 1, "a request to generate has one line");
    job_.require_all_read();
    return std::move(r_);
  }

 private:
  template <class T>
  void set(T SentenceOptions::* field, const char* key, std::vector<T> given, T fallback) {
    const std::vector<T> values = spread(key, std::move(given), batch_, fallback);
    for (int b = 0; b < batch_; ++b) r_.sentences[b].*field = values[b];
  }

  void set_count(int32_t SentenceOptions::* field, const char* key) {
    set(field, key, request_.integers(key, 0, kMaxSize), 0);
  }

  void set_real(float SentenceOptions::* field, const char* key) {
    set(field, key, request_.reals(key), 0.0f);
  }

  // Reads a factor, which must be above 0 and is 1 by default.
  void set_factor(float SentenceOptions::* field, const char* key, bool at_most_one = false) {
    const std::vector<float> given = request_.reals(key);
    for (float value : given) {
      require(value > 0 && (value <= 1 || !at_most_one), key, " is ", value, "; it must be above 0",
              at_most_one ? " and at most 1" : "");
    }
    set(field, key, given, 1.0f);
  }

  Words keep(const int32_t* first, int64_t size) {
    const int start = checked_size("the size of the word lists", {int64_t(r_.words.size())});
    r_.words.insert(r_.words.end(), first, first + size);
    return {start, static_cast<int32_t>(r_.words.size())};
  }

  void read_search() {
    o_.vocabulary = decoder_.vocabulary();
    const int top_id = o_.vocabulary - 1;
    const std::vector<int32_t> end_ids = request_.integers("end_ids", 0, top_id);
    const int ends = static_cast<int>(end_ids.size());
    require(ends <= kMaxEndIds, "there are ", ends, " end ids; at most ", kMaxEndIds,
            " are supported");
    for (int32_t id : end_ids) r_.words.insert(r_.words.end(), {1, id});
    o_.end_ids = {0, 2 * ends};

    o_.rule = request_.choice<BeamRule>("rule", {"v1", "v2", "hugging_face", "paddlenlp"});
    o_.beams = request_.integer("beams", 1, kMaxSize, 1);
    Limit::beams().check(o_.beams, "there are ", o_.beams, " beams");
    // With this many candidates, K go on even if every beam's end tokens are among the best.
    const int candidates_per_beam = o_.rule == BeamRule::kV1 ? 1 : 1 + std::max(ends, 1);
    checked_size("beams x candidates", {o_.beams, o_.beams, candidates_per_beam});
    checked_size("batch x beams", {batch_, o_.beams});
    o_.candidates = o_.beams * candidates_per_beam;
    o_.returned = request_.integer("returned", 1, o_.beams, o_.beams);

    o_.fill_id = request_.integer("fill_id", 0, top_id);
    set(&SentenceOptions::first_id, "first_id", request_.integers("first_id", -1, top_id), -1);
    o_.last_id = request_.integer("last_id", 0, top_id, -1);
    if (request_.has("early_stopping")) {
      o_.early_stopping = request_.choice<EarlyStopping>("early_stopping", {"0", "1", "never"});
    }
    o_.renormalize = request_.flag("renormalize");
    o_.sample = request_.flag("sample");
    o_.mean_scores = request_.flag("mean_scores");
    require(!o_.mean_scores || (o_.rule == BeamRule::kV1 && o_.beams == 1),
            "mean_scores takes the rule v1 and one beam");
    set_real(&SentenceOptions::length_penalty, "length_penalty");
    set_real(&SentenceOptions::diversity_rate, "diversity_rate");
    // This rule takes the rate from a candidate for each rank, where the others add it.
    if (o_.rule == BeamRule::kPaddleNlp) {
      for (SentenceOptions& own : r_.sentences) own.diversity_rate = -own.diversity_rate;
    }
  }

  // Every length limit is decided here, for eager calls and for stored graphs alike.
  void read_lengths() {
    const bool relative = request_.flag("relative_length");
    const bool whole_limit = request_.flag("whole_limit");
    const int table = decoder_.embedding->max_positions;
    const int context = request_.integer("max_positions", 2, kMaxSize, kMaxSize);
    const std::vector<int32_t> given = request_.integers("max_new_tokens", !relative, kMaxSize);
    require(!given.empty() || batch_ == 0, "generate lacks the field 'max_new_tokens'");
    for (int limit : given) {
      require(limit <= table || request_.has("max_positions"), "the output limit is ", limit,
              " tokens; the model has positions for ", table);
      limit = std::min(limit, context);
      Limit::output().check(limit, "the output limit is ", limit, " tokens");
    }
    set(&SentenceOptions::max_new_tokens, "max_new_tokens", given, 1);
    set_count(&SentenceOptions::min_new_tokens, "min_new_tokens");

    for (int b = 0; b < batch_; ++b) {
      int32_t& limit = r_.sentences[b].max_new_tokens;
      const int tokens = r_.sources.prompt(b).size, next = r_.sources.continuation(b).next_position;
      // A prompt whose positions were given may take up more of them than it has tokens.
      const int prompt = std::max(tokens, next);
      // A relative limit is cut to the position table and not refused, because with PaddleNLP's
      // default sizes it always lies past the table.
      if (relative) limit = std::min(limit + std::max(r_.sources.width, 1), table);
      require(!whole_limit || limit <= context - prompt, "prompt row ", b, " has ", prompt,
              " tokens, and max_new_tokens is ", limit, "; the model has positions for ", context);
      require(prompt < context, "prompt row ", b, " has ", prompt,
              " tokens, which leaves no room for a new one; the model's positions or its "
              "max_length allow ",
              context);
      limit = std::min(limit, context - prompt);
      require(next - 1 + limit <= table, "row ", b, " takes ", next, " position(s) and may get ",
              limit, " more tokens; the model has positions for ", table);
    }
  }

  void read_penalties() {
    set_factor(&SentenceOptions::temperature, "temperature");
    set_factor(&SentenceOptions::repetition_penalty, "repetition_penalty");
    set_real(&SentenceOptions::presence_penalty, "presence_penalty");
    set_count(&SentenceOptions::no_repeat_ngram_size, "no_repeat_ngram_size");
    const std::vector<int32_t> ids = request_.integers("penalised_id", -1, o_.vocabulary - 1);
    set(&SentenceOptions::penalised_id, "penalised_id", ids, -1);
  }

  // Reads one list of words for all sentences or, if `key.sizes` cuts it up, one for each.
  void read_word_lists(Words SentenceOptions::* field, const std::string& key, int values) {
    const std::vector<int32_t> all = request_.integers(key, 0, kMaxSize);
    std::vector<int32_t> sizes = request_.integers(key + ".sizes", 0, kMaxSize);
    if (sizes.empty()) sizes = {static_cast<int32_t>(all.size())};
    require(std::accumulate(sizes.begin(), sizes.end(), size_t{0}) == all.size(), key,
            ".sizes must add up to the ", all.size(), " numbers of ", key);
    std::vector<Words> lists;
    const int32_t* list = all.data();
    for (int size : sizes) {
      for (int at = 0; at < size; at += 1 + list[at]) {
        require(list[at] > 0 && at + list[at] < size, key, " has an empty or cut-off word");
        for (int i = 1; i <= list[at]; ++i) {
          require(list[at + i] < values, key, " holds the id ", list[at + i], "; ids go from 0 to ",
                  values - 1);
        }
      }
      lists.push_back(keep(list, size));
      list += size;
    }
    set(field, key.c_str(), lists, {});
  }

  void read_words() {
    read_word_lists(&SentenceOptions::bad_words, "bad_words", o_.vocabulary);
    read_word_lists(&SentenceOptions::first_bad_words, "first_bad_words", o_.vocabulary);
    read_word_lists(&SentenceOptions::stop_words, "stop_words", o_.vocabulary);
    read_word_lists(&SentenceOptions::stop_texts, "stop_texts", 256);
    if (!request_.has("stop_texts")) return;
    const Tensor& bytes = request_.tensor("token_bytes", job_.inputs);
    const Tensor& starts = request_.tensor("token_starts", job_.inputs);
    require(bytes.dtype == PF_UINT8 && starts.dtype == PF_INT32, "token_bytes is ", bytes,
            " and token_starts ", starts, "; they must be uint8 and int32");
    require_shape("token_starts", starts, {o_.vocabulary + 1});
    r_.token_texts = {.bytes = static_cast<const uint8_t*>(bytes.data),
                      .starts = static_cast<const int32_t*>(starts.data),
                      .size = checked_size("token_bytes", {element_count(bytes)})};
  }

  // A row's prefix ends before its trailing pads.
  void read_prefix() {
    const Tensor* prefix = request_.optional_tensor("prefix", job_.inputs);
    if (!prefix) return;
    const int pad_id = request_.integer("prefix_pad_id", -1, kMaxSize);
    require_shape("the forced prefix", *prefix, {batch_, kAny});
    const int width = checked_size("the forced prefix", {prefix->shape[1]});
    const std::vector<int64_t> ids = job_.backend.download_integers("the forced prefix", *prefix);
    for (int b = 0; b < batch_; ++b) {
      const int64_t* row = ids.data() + int64_t{b} * width;
      int length = width;
      while (length > 0 && row[length - 1] == pad_id) --length;
      require(length <= r_.sentences[b].max_new_tokens, "the forced prefix of row ", b, " has ",
              length, " tokens; the output limit is ", r_.sentences[b].max_new_tokens);
      for (int t = 0; t < length; ++t) require_token(row[t], o_.vocabulary, "prefix", b, t);
      r_.sentences[b].prefix = keep(std::vector<int32_t>(row, row + length).data(), length);
    }
  }

  void read_forced_words() {
    read_word_lists(&SentenceOptions::force_words, "force_words", o_.vocabulary);
    for (int b = 0; b < batch_; ++b) {
      SentenceOptions& own = r_.sentences[b];
      for (int at = own.force_words.first; at < own.force_words.last; at += 1 + r_.words[at]) {
        ++own.forced_words;
      }
      own.forced_tokens = own.force_words.size() - own.forced_words;
      if (own.forced_words == 0) continue;
      require(o_.beams > 1, "forced words need more than one beam");
      const int room = own.max_new_tokens - own.opening() - (o_.last_id >= 0);
      require(own.forced_tokens <= room, "the forced words of row ", b, " have ", own.forced_tokens,
              " tokens; the output limit leaves room for ", std::max(room, 0));
      checked_size("beams x forced words", {o_.beams, own.forced_words + o_.candidates});
    }
  }

  // A row takes the first random stream of its own seed, or a numbered stream of the shared seed.
  void read_sampling() {
    require(o_.rule == BeamRule::kV1 && o_.beams == 1, "sampling takes one beam, not ", o_.beams);
    set_factor(&SentenceOptions::top_p, "top_p", true);
    set_count(&SentenceOptions::top_k, "top_k");
    const std::vector<float> least = request_.reals("min_p");
    for (float p : least) require(p >= 0 && p <= 1, "min_p is ", p, "; it must be from 0 to 1");
    set(&SentenceOptions::min_p, "min_p", least, 0.0f);
    const Tensor& tensor = request_.tensor("seeds", job_.inputs);
    const bool per_row = request_.flag("seed_per_row");
    require_shape("the seeds", tensor, {per_row ? batch_ : 1});
    const std::vector<int64_t> seeds = job_.backend.download_integers("the seeds", tensor);
    for (int b = 0; b < batch_; ++b) {
      const int stream = per_row ? 0 : b;
      r_.seeds.push_back(random_word(seeds[per_row ? b : 0], stream));
    }
  }

  const Job& job_;
  Record& request_;
  const Stack& decoder_;
  GenerationRequest r_{};
  SearchOptions& o_ = r_.options;
  int batch_ = 0;
};

}  // namespace

GenerationRequest read_generation_request(const Job& job, const std::vector<Stack>& stacks) {
  return Reader(job, stacks).read();
}

}  // namespace pf
