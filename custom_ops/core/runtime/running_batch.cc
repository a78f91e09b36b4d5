#include "core/runtime/running_batch.h"

#include <algorithm>

#include "core/cache/layouts.h"
#include "core/runtime/search_state.h"

namespace pf {
namespace {

// A GPU's run of steps ends after this long, so that requests can join and leave.
constexpr std::chrono::milliseconds kRunTime{30};
// An idle batch keeps spare pages up to this size, so that the next call need not fault them in.
constexpr int64_t kSpareBytes = 4 << 20;

}  // namespace

RunningBatch::Workspace::Workspace(RunningBatch& batch)
    : backend(make_backend(batch.allocator_, batch.threads_)),
      transfers(*backend),
      pass(*backend, batch.stacks_.back(), batch.pool_),
      prefill(*backend, batch.stacks_) {}

RunningBatch::RunningBatch(Allocator& allocator, const std::vector<Stack>& stacks, int threads,
                           int most_beams)
    : allocator_(allocator),
      stacks_(stacks),
      threads_(threads),
      pool_(allocator, pool_shape(stacks.back())),
      scheduler_(most_beams),
      drafter_(stacks) {}

Statistics RunningBatch::statistics() const {
  Statistics now = statistics_;
  now.rows = rows_.size();
  now.pages = pool_.held_pages();
  now.sources = pool_.held_memories();
  now.bytes = allocator_.used();
  now.has_copy = drafter_.has_copy();
  return now;
}

void RunningBatch::add(std::shared_ptr<Request> request) {
  allocator_.set_limit(request->memory.megabytes);
  shared_bytes_ = request->memory.shared_bytes;
  pool_.bound_prefixes(request->memory.prefix_bytes);
  Entry& entry = entries_.emplace_back(std::move(request));
  scheduler_.add(entry);
  if (entry.is_finished()) end(entry, {});
}

Report& RunningBatch::report_for(const Entry& entry) {
  const int64_t id = entry.request->id;
  if (reports_.empty() || reports_.back().request != id) reports_.push_back({id, {}});
  return reports_.back();
}

void RunningBatch::end(Entry& entry, std::optional<Error> error) {
  const bool keeps_pages = entry.request->holds && error && error->status == PF_INTERRUPTED;
  Report& report = report_for(entry);
  report.is_last = true;
  report.error = std::move(error);
  for (size_t i = rows_.size(); i-- > 0;) {
    if (&rows_[i]->entry == &entry) remove(*rows_[i], keeps_pages);
  }
  scheduler_.remove(entry);
  has_shrunk_ = true;
  entries_.remove_if([&](const Entry& each) { return &each == &entry; });
}

void RunningBatch::close_workspace() {
  for (const auto& row : rows_) {
    if (row->stage == Row::Stage::kEncoding) row->stage = Row::Stage::kToEncode;
  }
  for (Entry& entry : entries_) entry.latest_job = 0;
  drafter_.forget();
  workspace_.reset();
}

void RunningBatch::sweep() {
  const Clock::time_point now = Clock::now();
  for (auto next = entries_.begin(); next != entries_.end();) {
    Entry& entry = *next++;
    if (entry.request->cancelled) {
      end(entry, Error(PF_INTERRUPTED, "the request was cancelled"));
    } else if (now >= entry.request->deadline) {
      end(entry, Error(PF_TIMED_OUT, "the request did not finish within its timeout"));
    }
  }
  held_.remove_if([](const auto& held) { return held.first->released.load(); });
  // Streams that nobody waits for may never be read again, and must not keep the others' memory.
  const auto is_wanted = [](const Entry& entry) {
    return entry.request->delivery != Delivery::kTokens || entry.request->awaited;
  };
  if (!std::exchange(has_shrunk_, false) && !entries_.empty()) return;
  if (std::any_of(entries_.begin(), entries_.end(), is_wanted)) return;
  const auto is_encoding = [](const auto& row) { return row->stage == Row::Stage::kEncoding; };
  if (std::none_of(rows_.begin(), rows_.end(), is_encoding)) close_workspace();
  pool_.trim(kSpareBytes);
}

void RunningBatch::run(void* stream) {
  sweep();
  if (entries_.empty()) return;
  gave_up_last_ = std::exchange(gave_up_, false);
  try {
    if (!workspace_) workspace_ = std::make_unique<Workspace>(*this);
    const DeviceScope device(*workspace_->backend, stream);
    const InterruptScope scope(this);
    try {
      work();
    } catch (const Error&) {
      pool_.settle(false);
      workspace_->transfers.flush();
      collect();
      throw;
    }
  } catch (const Error& error) {
    recover(error);
  } catch (const std::bad_alloc&) {
    recover(Error(PF_FAILED, "out of host memory"));
  }
  if (std::exchange(needs_new_workspace_, false)) close_workspace();
  if (has_shrunk_) sweep();
}

void RunningBatch::recover(const Error& error) {
  pool_.settle(false);
  if (error.status == PF_INTERRUPTED) {
    if (!gave_up_) throw error;
    // The newcomer may be gone by the next run, and must not cost a long pass again.
    for (Entry& entry : entries_) entry.has_had_company |= is_long_;
    return;
  }
  close_workspace();
  if (error.status == PF_OUT_OF_MEMORY && !is_split()) {
    bool freed = false;
    while (pool_.free_idle_page()) freed = true;
    if (freed || take_back(true)) return;
    if (!rows_.empty()) {
      Row& row = *rows_[0];
      const int piece = std::min(row.longest_piece, row.position());
      if (row.stage == Row::Stage::kReading && piece > 1)
        return void(row.longest_piece = piece / 2);
      // The workspace may have been sized for rows that have left.
      if (std::exchange(row.retried_at, row.position()) == row.position())
        end(row.entry, of_row(row.number, error));
      return;
    }
  }
  // A device or a rank has failed, and no request can count on its state.
  while (!entries_.empty()) end(entries_.front(), error);
}

void RunningBatch::work() {
  ++statistics_.runs;
  takers_.clear();
  int requests = 0;
  for (Entry& entry : entries_) {
    Request& r = *entry.request;
    if (r.awaited) r.unread_runs = 0;
    scheduler_.pause(entry, r.is_unread());
    if (r.delivery == Delivery::kTokens && !entry.is_paused()) ++r.unread_runs;
    requests += !entry.is_paused();
  }
  const bool in_company = requests > 1;
  has_had_company_ |= in_company;
  if (!admit()) return;
  std::vector<Row*> rows, ready;
  for (const auto& row : rows_) {
    if (row->entry.is_paused()) continue;
    row->entry.has_had_company |= in_company;
    rows.push_back(row.get());
    if (row->stage == Row::Stage::kDecoding) ready.push_back(row.get());
  }
  statistics_.most_rows = std::max<int64_t>(statistics_.most_rows, rows.size());

  // A lone request fills all its caches before it goes on, which makes its steps larger.
  auto& [backend, transfers, pass, prefill] = *workspace_;
  if (Prefill::Job* job = prefill.next_job(rows)) {
    const std::vector<KeyValues>& caches = pass.caches();
    begin(job->rows, false);
    prefill.encode(*job, caches);
    if (!in_company) return;
  }
  const std::vector<Piece> pieces = prefill.next_pieces(rows, in_company, pass.mixes(), ready);
  const bool mixed = pass.mixes() && !ready.empty();
  if (!pieces.empty()) {
    std::vector<Row*> takers = mixed ? ready : std::vector<Row*>();
    for (const Piece& piece : pieces) takers.push_back(piece.row);
    begin(takers, prefill.is_long(pieces) && !takers[0]->entry.has_had_company);
    const Clock::time_point started = Clock::now();
    mixed ? decode(ready, pieces, in_company) : pass.read(pieces);
    prefill.timed(pieces, Clock::now() - started);
    statistics_.prompt_tokens += tokens_of(pieces);
  }
  const bool waits = !pieces.empty() && (mixed || !in_company);
  if (!waits && !ready.empty()) decode(ready, {}, in_company);
  collect();
}

void RunningBatch::decode(std::vector<Row*> rows, const std::vector<Piece>& pieces,
                          bool in_company) {
  Backend& backend = *workspace_->backend;
  const Row& first = *rows[0];
  const bool is_lone = !in_company && pieces.empty() && first.request.sources.sentences() == 1 &&
                       first.search.options.beams == 1;
  Drafts* drafts = is_lone ? drafter_.drafts_for(backend, first) : nullptr;
  if (drafts && !gave_up_last_ && drafter_.is_copy_due(first)) {
    begin(rows, true);
    allocator_.set_aside(drafter_.make_copy(backend));
    drafts = drafter_.drafts_for(backend, first);
  }
  if (pieces.empty()) begin(rows, false);
  // Steps that exchange anything with other ranks cannot be recorded for replay.
  const int steps = is_split() ? 1 : backend.steps_per_run();
  stepped_tokens_ = steps + (drafts ? drafts->most() : 0);
  grant_slots(workspace_->transfers, rows, stepped_tokens_);
  stepped_ = rows;
  workspace_->pass.step(rows, pieces, drafts, steps, Clock::now() + kRunTime);
}

// Reports what the latest steps have made, and removes the rows that have ended.
void RunningBatch::collect() {
  const std::vector<Row*> rows = std::exchange(stepped_, {});
  follow(workspace_->transfers, rows, stepped_tokens_);
  std::vector<Row*> done;
  std::map<Entry*, int> failed;  // With the first row of each.
  for (Row* row : rows) {
    if (row->progress.not_finite) {
      int& first = failed.emplace(&row->entry, row->number).first->second;
      first = std::min(first, row->number);
    } else if (row->progress.done) {
      done.push_back(row);
    } else if (row->request.delivery == Delivery::kTokens && row->progress.step > row->delivered) {
      const int count = row->progress.step - std::exchange(row->delivered, row->progress.step);
      report_for(row->entry)
          .outputs.push_back(
              {row->number,
               PF_UNFINISHED,
               row->live.score,
               {row->tokens.end() - count, row->tokens.end()},
               {row->log_probabilities.end() - count, row->log_probabilities.end()}});
    }
  }
  std::vector<std::vector<Output>> found = read_hypotheses(workspace_->transfers, done);
  for (size_t i = 0; i < done.size(); ++i) {
    Row& row = *done[i];
    Entry& entry = row.entry;
    for (Output& output : found[i]) {
      const auto [ids, values] = std::tie(output.ids, output.log_probabilities);
      ids.erase(ids.begin(), ids.begin() + row.delivered);
      values.erase(values.begin(), values.begin() + row.delivered);
      report_for(entry).outputs.push_back(std::move(output));
    }
    scheduler_.finished(entry, row.number);
    remove(row, row.request.holds);
    if (entry.is_finished()) end(entry, {});
  }
  for (const auto& [entry, row] : failed) {
    const std::string cause =
        "the logits are NaN or infinite: a weight or an input is not finite, or the options ban "
        "every token or a forced word";
    end(*entry, of_row(row, Error(PF_NOT_FINITE, cause + stacks_.back().cache_advice())));
  }
}

void RunningBatch::begin(const std::vector<Row*>& rows, bool is_long) {
  takers_.clear();
  earliest_deadline_ = Clock::time_point::max();
  for (const Row* row : rows) {
    if (takers_.empty() || takers_.back() != &row->request) takers_.push_back(&row->request);
    earliest_deadline_ = std::min(earliest_deadline_, row->request.deadline);
  }
  is_long_ = is_long;
  rung_ = true;
}

// A pass changes nothing that doing it again would not repair, so it can be given up at any point:
// for a request that no longer wants it, or because it is long and another has arrived. It is not
// given up twice running while some request still wants it, or that one might never go on.
bool RunningBatch::interrupts() {
  if (gave_up_ || takers_.empty() || is_split()) return gave_up_;
  if (is_long_ && arrived_.load(std::memory_order_relaxed)) return gave_up_ = true;
  const bool is_late =
      earliest_deadline_ != Clock::time_point::max() && Clock::now() >= earliest_deadline_;
  if (!is_late && !(rung_.load(std::memory_order_relaxed) && rung_.exchange(false))) return false;
  const Clock::time_point now = Clock::now();
  size_t gone = 0;
  earliest_deadline_ = Clock::time_point::max();
  for (const Request* request : takers_) {
    if (request->cancelled || now >= request->deadline) {
      ++gone;
    } else {
      earliest_deadline_ = std::min(earliest_deadline_, request->deadline);
    }
  }
  return gave_up_ = gone == takers_.size() || (gone > 0 && !gave_up_last_);
}

}  // namespace pf
