#include "core/search_state.h"

#include <algorithm>
#include <numeric>

#include "core/search_rules.h"

namespace pf {
namespace {

// The slots [first, first + count), best first.
std::vector<int> by_score(const std::vector<Hypothesis>& hypotheses, int first, int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), first);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return hypotheses[a].score > hypotheses[b].score; });
  return order;
}

}  // namespace

Search lay_out_search(const GenerationRequest& r, Arena& arena) {
  Search s{};
  s.options = r.options;
  s.sentences = r.sources.sentences();
  s.prefix_width = r.prefix_width;
  const int slots = s.slots(), offers = s.options.offers;
  const auto words = [&](const std::vector<int32_t>& list) {
    const int size = static_cast<int>(list.size());
    return Words{arena.take<int32_t>({size}), size};
  };
  s.end_ids = words(r.end_ids);
  s.bad_words = words(r.bad_words);
  s.stop_words = words(r.stop_words);
  s.prefix = arena.take<int32_t>({s.sentences, s.prefix_width});
  s.progress = arena.take<Progress>({1});
  s.sentence = arena.take<Sentence>({s.sentences});
  s.live = arena.take<Hypothesis>({slots});
  s.pool = arena.take<Hypothesis>({slots});
  s.history = arena.take<int32_t>({slots, s.history_width()});
  s.pool_history = arena.take<int32_t>({slots, s.history_width()});
  s.ancestry = arena.take<int32_t>({slots, s.options.max_new_tokens});
  for (int32_t** column : {&s.rows.token, &s.rows.position, &s.rows.slot, &s.rows.visible,
                           &s.rows.memory_start, &s.rows.memory_length, &s.row_of}) {
    *column = arena.take<int32_t>({slots});
  }
  s.rows.uniform = arena.take<float>({slots});
  s.top_ids = arena.take<int32_t>({slots, offers});
  s.top_values = arena.take<float>({slots, offers});
  s.log_sum_exp = arena.take<float>({slots});
  s.offer = arena.take<Hypothesis>({slots, offers});
  s.offer_key = arena.take<float>({slots, offers});
  s.shortlist = arena.take<Hypothesis>({s.sentences, offers});
  s.spare = arena.take<int32_t>({slots, 2, s.history_width()});
  return s;
}

void start_search(Backend& backend, const GenerationRequest& r, const Search& s) {
  // Everything that starts with a value lies before the ancestry, so one upload sets it all.
  Arena measure;
  lay_out_search(r, measure);
  const std::unique_ptr<char[]> image(new char[measure.used()]);
  Arena arena(image.get());
  const Search host = lay_out_search(r, arena);
  const int64_t bytes = reinterpret_cast<char*>(host.ancestry) - image.get();
  std::fill_n(image.get(), bytes, 0);

  const auto set = [](const int32_t* to, const std::vector<int32_t>& values) {
    std::copy(values.begin(), values.end(), const_cast<int32_t*>(to));
  };
  set(host.end_ids.data, r.end_ids);
  set(host.bad_words.data, r.bad_words);
  set(host.stop_words.data, r.stop_words);
  set(host.prefix, r.prefix);
  *host.progress = {s.sentences, 0};
  std::copy(r.sentences.begin(), r.sentences.end(), host.sentence);
  for (int slot = 0; slot < s.slots(); ++slot) {
    const bool first = slot % s.options.beams == 0;
    host.live[slot] = first ? Hypothesis{0, 0, 0, s.options.start_id, -1} : no_hypothesis();
    host.pool[slot] = no_hypothesis();
    host.history_of(slot)[0] = s.options.start_id;
  }
  backend.copy_to_device(reinterpret_cast<char*>(s.ancestry) - bytes, image.get(), bytes);
}

void write_hypotheses(Backend& backend, const Search& s, int returned) {
  const int beams = s.options.beams;
  const auto sentences = backend.download(s.sentence, s.sentences);
  const auto live = backend.download(s.live, s.slots());
  const auto pool = backend.download(s.pool, s.slots());
  const auto history = backend.download(s.history, s.slots() * s.history_width());
  const auto pool_history = backend.download(s.pool_history, s.slots() * s.history_width());

  // The pool comes first; a place that it leaves empty takes the live hypothesis of that rank.
  std::vector<const int32_t*> tokens;
  std::vector<int32_t> lengths;
  std::vector<float> scores;
  for (int b = 0; b < s.sentences; ++b) {
    const std::vector<int> pooled = by_score(pool, b * beams, sentences[b].pooled);
    const std::vector<int> running = by_score(live, b * beams, beams);
    for (int rank = 0; rank < returned; ++rank) {
      const bool from_pool = rank < sentences[b].pooled;
      const int slot = from_pool ? pooled[rank] : running[rank];
      const Hypothesis& chosen = (from_pool ? pool : live)[slot];
      tokens.push_back((from_pool ? pool_history : history).data() + slot * s.history_width() + 1);
      lengths.push_back(chosen.length);
      scores.push_back(chosen.score);
    }
  }

  const int64_t longest = lengths.empty() ? 0 : *std::max_element(lengths.begin(), lengths.end());
  std::vector<int32_t> ids(lengths.size() * longest, s.options.fill_id);
  for (size_t i = 0; i < lengths.size(); ++i) {
    std::copy_n(tokens[i], lengths[i], ids.begin() + i * longest);
  }
  backend.write_output(0, tensor_like(PF_INT32, {s.sentences, returned, longest}), ids);
  backend.write_output(1, tensor_like(PF_INT32, {s.sentences, returned}), lengths);
  backend.write_output(2, tensor_like(PF_FLOAT32, {s.sentences, returned}), scores);
}

}  // namespace pf
