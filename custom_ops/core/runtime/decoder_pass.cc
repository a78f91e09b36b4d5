#include "core/runtime/decoder_pass.h"

#include <algorithm>

#include "core/cache/layouts.h"
#include "core/search/select.h"

namespace pf {
namespace {

template <class Each>
void for_each_column(StepRows& rows, Each each) {
  for (int32_t** column :
       {&rows.token, &rows.index, &rows.sequence, &rows.visible, &rows.memory_block,
        &rows.memory_length, &rows.position, &rows.height_offset, &rows.width_offset, &rows.type}) {
    each(*column);
  }
  each(rows.draw);
  each(rows.floor);
}

PassTable::Token token_of(const StepRows& rows, int r) {
  return {.id = rows.token[r],
          .index = rows.index[r],
          .place = {rows.position[r], rows.height_offset[r], rows.width_offset[r], rows.type[r]},
          .sequence = rows.sequence[r],
          .visible = rows.visible[r],
          .memory_sequence = rows.memory_block[r],
          .memory_visible = rows.memory_length[r]};
}

void point_at(const StepRows& rows, int count, Pass& pass) {
  pass.tokens = count;
  pass.index = rows.index;
  pass.position = rows.position;
  pass.height_offset = rows.height_offset;
  pass.width_offset = rows.width_offset;
  pass.type = rows.type;
  pass.queue_position = nullptr;
  pass.self.sequence = rows.sequence;
  pass.self.count = rows.visible;
  pass.memory.sequence = rows.memory_block;
  pass.memory.count = rows.memory_length;
}

// Counts in one bucket get the same number.
int power_of_two_from(int count) {
  int power = 1;
  while (power < count) power *= 2;
  return power;
}

}  // namespace

DecoderPass::DecoderPass(Backend& backend, const Stack& decoder, KvPool& pool)
    : backend_(backend),
      decoder_(decoder),
      pool_(pool),
      stops_early_(decoder.split.stages == 1 && !decoder.attentions().empty()),
      mixes_(stops_early_ && backend.is_host() && !decoder.reads_memory()) {}

const std::vector<KeyValues>& DecoderPass::caches() {
  if (!pool_.has_moved() && !pass_.caches.empty()) return pass_.caches;
  std::vector<KeyValues> views = std::exchange(pass_.caches, {});  // Stays empty after a failure.
  for (int part = 0; part < kPoolParts; ++part) {
    const PoolBlock* blocks = block_mirrors_[part].of(backend_, pool_.blocks(part));
    if (std::exchange(blocks_[part], blocks) != blocks) views.clear(), is_recorded_ = false;
  }
  return pass_.caches = views.empty() ? view_pool(decoder_, blocks_) : std::move(views);
}

void DecoderPass::make_room(int tokens, int logit_rows) {
  if (tokens > token_room_) {
    token_room_ = 0, is_recorded_ = false;
    runner_.emplace(backend_, decoder_, tokens);
    token_room_ = tokens;
  }
  if (logit_rows > logit_room_) {
    logit_room_ = 0, is_recorded_ = false;
    logit_memory_.reset();
    logits_.stride = round_up(decoder_.vocabulary(), kPanel);
    logit_memory_ = backend_.buffer<float>(product({logit_rows, logits_.stride}));
    logits_.data = logit_memory_.get();
    logit_room_ = logit_rows;
  }
}

void DecoderPass::add_sequence(const Row& row, int beam) {
  slot_tables_.push_back(row.search.slots_of(beam));
  vectors_.push_back(row.entry.floats);
}

void DecoderPass::point_at_sequences() {
  is_recorded_ = false;
  pass_.self.slots.tables = slot_tables_mirror_.of(backend_, slot_tables_);
  pass_.sequence_vectors = vectors_mirror_.of(backend_, vectors_);
}

void DecoderPass::lay_out(const std::vector<Row*>& rows) {
  const auto is_same = [](const Row* row, int64_t serial) { return row->serial == serial; };
  if (std::equal(rows.begin(), rows.end(), serials_.begin(), serials_.end(), is_same)) return;
  serials_.clear(), searches_.clear(), groups_.clear(), slot_tables_.clear(), vectors_.clear();
  longest_memory_ = 0;
  for (std::vector<Row*> left = rows; !left.empty();) {
    SearchBatch& batch = groups_.emplace_back().batch;
    batch.first_sequence = slot_tables_.size();
    const SearchOptions options = left[0]->search.options;
    const auto joins = [&](const Row* row) {
      if (!select_alike(row->search.options, options)) return false;
      include(batch, searches_.emplace_back(row->search));
      for (int beam = 0; beam < options.beams; ++beam) add_sequence(*row, beam);
      longest_memory_ = std::max(longest_memory_, row->search.sentence.memory_length);
      return true;
    };
    left.erase(std::remove_if(left.begin(), left.end(), joins), left.end());
  }
  beams_ = checked_size("batch x beams", {int64_t(slot_tables_.size())});
  step_memory_.reset();
  step_memory_ = backend_.block_for([&](Arena& arena) {
    running_ = arena.take<int32_t>({1});
    for_each_column(rows_, [&](auto*& column) {
      column = arena.take<std::remove_reference_t<decltype(*column)>>({beams_});
    });
    for (Group& group : groups_) {
      const int beams = group.batch.total_beams(), candidates = group.batch.options.candidates;
      group.batch.step = {.rows = {},
                          .top_ids = arena.take<int32_t>({beams, candidates}),
                          .top_values = arena.take<float>({beams, candidates}),
                          .log_sum_exp = arena.take<float>({beams}),
                          .running = running_};
    }
  });
  const Search* searches = searches_mirror_.of(backend_, searches_);
  for (Group& group : groups_) {
    group.batch.searches = searches;
    searches += group.batch.count;
  }
  backend_.upload(running_, {static_cast<int32_t>(rows.size())});
  point_at_sequences();
  for (const Row* row : rows) serials_.push_back(row->serial);
}

void DecoderPass::list(const std::vector<Piece>& pieces) {
  slot_tables_.resize(beams_);
  vectors_.resize(beams_);
  for (const auto& [row, from, to] : pieces) {
    const Sources& sources = row->request.sources;
    const Sentence& sentence = row->search.sentence;
    for (int t = from; t < to; ++t) {
      // Tokens that see each other go in one micro-batch.
      if (sources.starts_block(row->number, t) > 0)
        pass_.micro_batch_starts.push_back(table_.size());
      table_.add({.id = row->tokens[t],
                  .index = t,
                  .place = sources.place(row->number, t),
                  .sequence = static_cast<int32_t>(slot_tables_.size()),
                  .visible = sources.visible(row->number, t),
                  .memory_sequence = sentence.memory_block,
                  .memory_visible = sentence.memory_length});
    }
    add_sequence(*row, 0);
    pass_.self.max_keys = std::max<int>(pass_.self.max_keys, row->tokens.size());
    pass_.memory.max_keys = std::max(pass_.memory.max_keys, sentence.memory_length);
  }
  point_at_sequences();
}

void DecoderPass::read(const std::vector<Piece>& pieces) {
  make_room(tokens_of(pieces), 0);
  caches();
  table_.clear(), pass_.micro_batch_starts.clear();
  list(pieces);
  pass_.self.is_prefill = true;
  pass_.self.one_token_per_sequence = false;
  pass_.part = stops_early_ ? Pass::Part::kToLastKeys : Pass::Part::kWhole;
  runner_->embed(table_.upload(backend_, pass_), pass_);
  runner_->run(pass_);
  pool_.settle(true);
}

void DecoderPass::step(const std::vector<Row*>& rows, const std::vector<Piece>& pieces,
                       Drafts* drafts, int steps, Clock::time_point deadline) {
  lay_out(rows);
  const int logit_rows = beams_ + (drafts ? drafts->most() : 0);
  make_room(logit_rows + tokens_of(pieces), logit_rows);
  caches();
  int keys = 0, steps_left = 0;
  for (const Row* row : rows) {
    keys = std::max(keys, row->position() + steps + logit_rows - beams_);
    steps_left = std::max(steps_left, row->search.own.max_new_tokens - row->progress.step);
  }
  keys = power_of_two_from(keys);
  is_recorded_ &= std::exchange(max_keys_, keys) == keys;
  table_.clear(), pass_.micro_batch_starts.clear();
  pass_.self.max_keys = max_keys_;
  pass_.memory.max_keys = longest_memory_;
  pass_.self.is_prefill = false;
  pass_.self.one_token_per_sequence = pieces.empty() && !drafts;
  if (steps == 1) return issue_step(pieces, drafts);
  const size_t bucket = power_of_two_from(beams_) + (groups_.size() << 32);
  backend_.repeat({.step = [&] { issue_step({}, nullptr); },
                   .running = running_,
                   .max_steps = std::min(steps, steps_left),
                   .deadline = deadline,
                   .signature = bucket + (decoder_.sublayers.size() << 48),
                   .unchanged = std::exchange(is_recorded_, false)});
  is_recorded_ = true;
}

int DecoderPass::schedule() {
  int rows = 0;
  for (Group& group : groups_) {
    group.batch.step.rows = rows_;
    for_each_column(group.batch.step.rows, [&](auto*& column) { column += rows; });
    group.first_row = rows;
    rows += group.rows = backend_.schedule(group.batch);
  }
  return rows;
}

// On a GPU this has neither pieces nor drafts, and so needs no decision from the host.
void DecoderPass::issue_step(const std::vector<Piece>& pieces, Drafts* drafts) {
  Sources::Tokens proposed{nullptr, 0};
  if (drafts) {
    groups_[0].batch.step.rows = rows_;
    proposed = drafts->propose(groups_[0].batch, pass_);
  }
  const int rows = schedule();
  const int32_t* tokens = rows_.token;
  point_at(rows_, rows, pass_);
  if (proposed.size > 0 || !pieces.empty()) {
    for (int r = 0; r < rows; ++r) table_.add(token_of(rows_, r));
    for (int i = 0; i < proposed.size; ++i) {
      PassTable::Token token = token_of(rows_, 0);
      token.id = proposed.data[i];
      token.visible = (token.index += i + 1) + 1;
      token.place = searches_[0].sentence.continuation.at(searches_[0].progress->step + i + 1);
      table_.add(token);
    }
    if (!pieces.empty()) list(pieces);
    tokens = table_.upload(backend_, pass_);
  }
  runner_->embed(tokens, pass_);
  pass_.part = pieces.empty() ? Pass::Part::kWhole : Pass::Part::kToLastKeys;
  runner_->run(pass_);
  if (!pieces.empty()) {
    pool_.settle(true);
    pass_.tokens = rows;
    pass_.part = Pass::Part::kFromLastAttention;
    runner_->run(pass_);
  }
  const int accepted = choose_tokens(rows, tokens);
  if (drafts) drafts->verified(accepted);
}

// Returns how many of the pass's tokens after the scheduled `rows`, which are drafts, were chosen.
int DecoderPass::choose_tokens(int rows, const int32_t* tokens) {
  // Only a lone selection of all the logits can be made as they are computed.
  const bool whole = groups_.size() == 1 && pass_.tokens == rows;
  const auto plain = whole ? plain_selection(groups_[0].batch, logits_, rows) : std::nullopt;
  runner_->project(0, pass_.tokens, logits_, plain ? &*plain : nullptr);
  for (const Group& group : groups_) {
    if (!plain) select_tokens(backend_, group.batch, logits_.from_row(group.first_row), group.rows);
    backend_.advance(group.batch);
  }
  // If the search chooses a draft token, that token's logits are the next step's, bit for bit.
  const Search& s = searches_[0];
  int row = rows;
  for (; row < pass_.tokens && !s.progress->done && s.live[0].token == tokens[row]; ++row) {
    select_tokens(backend_, groups_[0].batch, logits_.from_row(row), schedule());
    backend_.advance(groups_[0].batch);
  }
  return row - rows;
}

}  // namespace pf
