#include "core/runtime/search_state.h"

#include <algorithm>
#include <numeric>

namespace pf {
namespace {

// A model with sliding layers keeps this many keys more than it needs while it decodes, so that a
// later prompt which departs from this one near its end still finds its window.
constexpr int kSpareWindow = 256;
// A prompt of this many tokens takes long enough to read that its pages are worth keeping.
constexpr int kLongPrompt = 256;

void lay_out(Search& s, Arena& arena) {
  const int beams = s.options.beams, candidates = s.options.candidates;
  const int new_tokens = s.own.max_new_tokens, words = s.own.forced_words;
  s.progress = arena.take<Progress>({1});
  s.live = arena.take<Hypothesis>({beams});
  s.finished = arena.take<Hypothesis>({beams});
  s.finished_heap = arena.take<uint64_t>({beams});
  s.row_of = arena.take<int32_t>({beams});
  s.candidate_keys = arena.take<uint64_t>({beams, candidates});
  s.candidate_count = arena.take<int32_t>({1});
  s.best = arena.take<Hypothesis>({candidates});
  s.matches = arena.take<WordMatch>({beams, words});
  s.banked = arena.take<BankedCandidate>({words > 0, s.banked_count()});
  s.banked_keys = arena.take<uint64_t>({words > 0, s.banked_count()});
  s.history = arena.take<int32_t>({beams, s.max_length()});
  s.slots = arena.take<int32_t>({beams, s.max_length()});
  s.log_probabilities = arena.take<float>({beams, new_tokens});
  s.finished_tokens = arena.take<TokenEntry>({s.options.rule != BeamRule::kV1, beams, new_tokens});
  s.penalised = arena.take<float>({s.own.has_penalties(), beams, s.max_length()});
  s.inherited = arena.take<TokenEntry>({beams, new_tokens});
}

void grant_to_lone_beam(Transfers& transfers, Row& row, int end) {
  const int room = std::min(row.cache->extend(row.position(), end), row.search.max_length());
  if (room <= row.granted) return;
  std::vector<int32_t> slots(room - row.granted);
  for (size_t i = 0; i < slots.size(); ++i) slots[i] = row.cache->slot_of(row.granted + i);
  transfers.upload(row.search.slots + row.granted, slots.data(), slots.size());
  row.granted = room;
}

// A row's beams, and their slots for the positions from first_own() up to `from`.
struct BeamSlots {
  Row* row;
  int from, end;
  std::vector<Hypothesis> live;
  std::vector<int32_t> slots;
};

void grant_to_beams(Transfers& transfers, BeamSlots& beams) {
  Row& row = *beams.row;
  const int count = beams.live.size(), each = beams.slots.size() / count;
  const int steps = beams.end - beams.from;
  auto needed = beams.slots.begin();
  for (int beam = 0; beam < count; ++beam) {
    if (beams.live[beam].ended || !(beams.live[beam].score > -kInfinity)) continue;
    if (const auto own = beams.slots.begin() + int64_t{beam} * each; own != needed) {
      std::copy_n(own, each, needed);
    }
    needed += each;
  }
  beams.slots.erase(needed, beams.slots.end());
  const auto slots = row.cache->recycle(beams.slots, count * steps, beams.end - 1);
  for (int beam = 0; beam < count; ++beam) {
    transfers.upload(row.search.slots_of(beam) + beams.from, &slots[beam * steps], steps);
  }
  row.granted = beams.end;
}

// The hypotheses' numbers, best first.
std::vector<int> by_score(const Hypothesis* hypotheses, int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return hypotheses[a].score > hypotheses[b].score; });
  return order;
}

pf_finish_reason finish_reason(const Row& row, bool ended, const std::vector<int32_t>& ids) {
  const SearchOptions& o = row.search.options;
  if (!ended) return PF_FINISH_LENGTH;
  // The model had no choice in an end token that the limit forced.
  if (ids.back() == o.last_id && static_cast<int>(ids.size()) == row.search.own.max_new_tokens) {
    return PF_FINISH_LENGTH;
  }
  for (int at = o.end_ids.first; at < o.end_ids.last; at += 2) {
    if (row.request.words[at + 1] == ids.back()) return PF_FINISH_END;
  }
  return PF_FINISH_STOP;
}

}  // namespace

void start_search(Backend& backend, Transfers& transfers, Row& row, bool in_company) {
  const Request& r = row.request;
  const int b = row.number;
  const auto [prompt, length] = r.sources.prompt(b);
  if (row.progress.step == 0) {
    row.tokens.assign(prompt, prompt + length);
    row.live = {.score = 0, .token = prompt[length - 1]};
  }
  const bool shares = r.sources.is_plain_prompt(b) && (r.holds || r.memory.prefix_bytes > 0);
  // A conversation repeats its own pages, which says nothing of their use once it has ended.
  const Worth of_long = in_company ? kLasting : kRecent;
  const Worth worth = r.holds ? kRecent : length >= kLongPrompt ? of_long : kSpare;
  row.cache->start(row.tokens, shares, worth, !r.holds);
  const int memory_length = r.sources.memory_length(b);

  Search& s = row.search;
  s.options = r.options;
  s.own = r.sentences[b];
  s.sentence = {.seed = r.seeds.empty() ? 0 : r.seeds[b],
                .memory_block = memory_length > 0 ? row.cache->take_memory(memory_length) : 0,
                .memory_length = memory_length,
                .prompt_length = length,
                .first_seen = r.sources.has_embedded_prompts() ? length : 0,
                .continuation = r.sources.continuation(b)};
  s.words = row.entry.words;
  s.token_texts = row.entry.token_texts;
  row.search_memory = backend.block_for([&](Arena& arena) { lay_out(s, arena); });

  // Only the first beam is alive, and its slots hold the prompt for them all.
  std::vector<Hypothesis> hypotheses(s.options.beams);
  transfers.upload(s.finished, hypotheses.data(), hypotheses.size());
  hypotheses[0] = row.live;
  transfers.upload(s.live, hypotheses.data(), hypotheses.size());
  transfers.upload(s.progress, &row.progress, 1);
  transfers.upload(s.log_probabilities, row.log_probabilities.data(), row.progress.step);
  std::vector<int32_t> slots(row.granted = row.tokens.size());
  for (int t = 0; t < row.granted; ++t) slots[t] = row.cache->slot_of(t);
  for (int beam = 0; beam < s.options.beams; ++beam) {
    transfers.upload(s.history_of(beam), row.tokens.data(), row.granted);
    transfers.upload(s.slots_of(beam), slots.data(), row.granted);
  }
}

void grant_slots(Transfers& transfers, const std::vector<Row*>& rows, int steps) {
  const auto end_of = [&](const Row* row) {
    return std::min(row->position() + steps, row->search.max_length() - 1);
  };
  std::vector<BeamSlots> searches;
  for (Row* row : rows) {
    const Search& s = row->search;
    // A row's first step may come with the last piece of its prompt, which needs earlier keys.
    if (row->stage == Row::Stage::kDecoding) {
      row->cache->slide_to(row->position() - std::min(kSpareWindow, s.sentence.prompt_length));
    }
    if (s.options.beams == 1) continue;
    if (row->progress.step == 0) row->cache->extend(row->position(), row->position() + 1);
    if (end_of(row) <= row->granted) continue;
    const int from = std::max(row->position(), s.sentence.prompt_length);
    const int64_t first = row->cache->first_own(), each = from - first;
    searches.push_back({row, from, end_of(row), std::vector<Hypothesis>(s.options.beams),
                        std::vector<int32_t>(s.options.beams * each)});
  }
  for (BeamSlots& beams : searches) {
    const Search& s = beams.row->search;
    const int64_t each = beams.slots.size() / s.options.beams;
    transfers.download(beams.live.data(), s.live, s.options.beams);
    for (int beam = 0; beam < s.options.beams; ++beam) {
      transfers.download(&beams.slots[beam * each], s.slots_of(beam) + beams.from - each, each);
    }
  }
  transfers.flush();
  for (BeamSlots& beams : searches) grant_to_beams(transfers, beams);
  for (Row* row : rows) {
    if (row->search.options.beams == 1) grant_to_lone_beam(transfers, *row, end_of(row));
  }
  transfers.flush();
}

void follow(Transfers& transfers, const std::vector<Row*>& rows, int steps) {
  for (Row* row : rows) {
    const Search& s = row->search;
    if (s.options.beams == 1) {
      const int made = row->progress.step, known = row->tokens.size();
      const int count = std::min(steps, s.own.max_new_tokens - made);
      row->tokens.resize(known + count);
      row->log_probabilities.resize(made + count);
      transfers.download(row->tokens.data() + known, s.history + known, count);
      transfers.download(row->log_probabilities.data() + made, s.log_probabilities + made, count);
      transfers.download(&row->live, s.live, 1);
    }
    transfers.download(&row->progress, s.progress, 1);
  }
  transfers.flush();
  for (Row* row : rows) {
    if (row->position() > row->cache->to_read()) row->stage = Row::Stage::kDecoding;
    if (row->search.options.beams > 1) continue;
    row->tokens.resize(row->position() + 1);
    row->log_probabilities.resize(row->progress.step);
    row->cache->publish(row->tokens, row->position(), row->request.holds ? kRecent : kSpare);
  }
}

std::vector<std::vector<Output>> read_hypotheses(Transfers& transfers,
                                                 const std::vector<Row*>& rows) {
  struct Found {
    std::vector<Hypothesis> live, finished;
    std::vector<std::vector<TokenEntry>> entries;  // For each output that is a finished one.
    std::vector<bool> ended;
  };
  std::vector<Found> found(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    const Search& s = rows[i]->search;
    found[i].live.resize(s.options.beams);
    found[i].finished.resize(rows[i]->progress.finished);
    transfers.download(found[i].live.data(), s.live, found[i].live.size());
    transfers.download(found[i].finished.data(), s.finished, found[i].finished.size());
  }
  transfers.flush();

  // Finished hypotheses come first. If they are too few, each later rank takes the live
  // hypothesis of that same rank, as in PaddleNLP.
  std::vector<std::vector<Output>> outputs(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    const Search& s = rows[i]->search;
    auto& [live, finished, entries, ended] = found[i];
    const std::vector<int> best_finished = by_score(finished.data(), finished.size());
    const std::vector<int> best_live = by_score(live.data(), live.size());
    outputs[i].resize(s.options.returned);
    entries.resize(std::min(finished.size(), outputs[i].size()));
    for (size_t rank = 0; rank < outputs[i].size(); ++rank) {
      const bool is_finished = rank < entries.size();
      const int beam = (is_finished ? best_finished : best_live)[rank];
      const Hypothesis& h = (is_finished ? finished : live)[beam];
      Output& output = outputs[i][rank];
      output.row = rows[i]->number;
      output.score = h.score / (s.options.mean_scores ? std::max(h.length, 1) : 1);
      output.ids.resize(h.length);
      output.log_probabilities.resize(h.length);
      ended.push_back(h.ended);
      const int64_t first = s.token_index(beam, 0);
      if (is_finished) {
        entries[rank].resize(h.length);
        transfers.download(entries[rank].data(), s.finished_tokens + first, h.length);
      } else {
        transfers.download(output.ids.data(), s.history_of(beam) + s.sentence.prompt_length,
                           h.length);
        transfers.download(output.log_probabilities.data(), s.log_probabilities + first, h.length);
      }
    }
  }
  transfers.flush();

  for (size_t i = 0; i < rows.size(); ++i) {
    for (size_t rank = 0; rank < outputs[i].size(); ++rank) {
      Output& output = outputs[i][rank];
      for (size_t t = 0; rank < found[i].entries.size() && t < output.ids.size(); ++t) {
        output.ids[t] = found[i].entries[rank][t].token;
        output.log_probabilities[t] = found[i].entries[rank][t].log_probability;
      }
      output.reason = finish_reason(*rows[i], found[i].ended[rank], output.ids);
    }
  }
  return outputs;
}

}  // namespace pf
