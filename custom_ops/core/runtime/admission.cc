// How a RunningBatch starts rows, and takes their memory back when there is too little.
#include <algorithm>

#include "core/runtime/running_batch.h"
#include "core/runtime/search_state.h"

namespace pf {
namespace {

int64_t cache_bytes(const Sources& sources, int row, int64_t new_tokens, const PoolShape& shape) {
  const int64_t slots = sources.prompt(row).size + new_tokens;
  return slots * shape.slot_bytes[kFullPart] +
         std::min<int64_t>(slots, shape.window) * shape.slot_bytes[kSlidingPart] +
         sources.memory_length(row) * shape.slot_bytes[kMemoryPart];
}

void make_resident(Backend& backend, Entry& entry) {
  const Request& r = *entry.request;
  entry.copies.clear();
  const auto resident = [&](const auto& values) {
    if (backend.is_host()) return values.data();
    const auto copy = backend.buffer<std::decay_t<decltype(values[0])>>(values.size());
    backend.upload(copy.get(), values);
    return static_cast<decltype(values.data())>(entry.copies.emplace_back(copy).get());
  };
  entry.words = resident(r.words);
  entry.floats = r.floats;
  entry.token_texts = r.token_texts;
  if (r.on_host) {
    if (r.floats) entry.floats = resident(r.host_floats);
    entry.token_texts.bytes = resident(r.host_token_bytes);
    entry.token_texts.starts = resident(r.host_token_starts);
  }
  entry.is_resident = true;
}

}  // namespace

void require_room(const Request& r, const PoolShape& shape) {
  for (int b = 0; b < r.sources.sentences(); ++b) {
    const SentenceOptions& own = r.sentences[b];
    const int fewest = own.stop_words.size() + own.stop_texts.size() > 0 ? 1
                       : r.options.end_ids.size() > 0
                           ? std::min(own.min_new_tokens, own.max_new_tokens)
                           : own.max_new_tokens;
    try {
      require_memory(r.memory.megabytes, cache_bytes(r.sources, b, std::max(fewest - 1, 0), shape));
    } catch (const Error& error) {
      throw of_row(b, error);
    }
  }
}

void RunningBatch::start(Entry& entry) {
  if (!entry.is_resident) make_resident(*workspace_->backend, entry);
  auto row = std::make_unique<Row>(entry, entry.next_row(), started_++, pool_);
  const auto trail = entry.preempted.find(row->number);
  if (trail != entry.preempted.end()) static_cast<Trail&>(*row) = trail->second;
  start_search(*workspace_->backend, workspace_->transfers, *row, has_had_company_);
  if (trail != entry.preempted.end()) entry.preempted.erase(trail);
  if (row->search.sentence.memory_length > 0) row->stage = Row::Stage::kToEncode;
  rows_.push_back(std::move(row));
  scheduler_.started(entry);
  entry.retried_row = -1;
}

// The ranks of a split model must start the same rows whatever memory each has, so there only the
// request's own bounds count, and a lack of memory is an error. Returns whether the run goes on.
bool RunningBatch::admit() {
  const auto free_page = [&] { return !is_split() && pool_.free_idle_page(); };
  while (allocator_.used() > shared_bytes_ &&
         (free_page() || (rows_.size() > 1 && take_back(true)))) {
  }
  while (RowQueue* queue = scheduler_.next()) {
    Entry& entry = static_cast<Entry&>(*queue);
    const bool alone = scheduler_.running_beams() == 0;
    const int64_t needed =
        cache_bytes(entry.request->sources, entry.next_row(), kPageSlots, pool_.shape());
    if (!alone && allocator_.used() - pool_.idle_bytes() + needed > shared_bytes_) {
      if (take_back(false)) continue;
      break;
    }
    const bool had_idle_pages = pool_.idle_bytes() > 0 && !is_split();
    try {
      start(entry);
    } catch (const Error& error) {
      if (error.status != PF_OUT_OF_MEMORY) throw;
      workspace_->transfers.flush();
      while (free_page()) {
      }
      if (had_idle_pages || take_back(false)) continue;
      const int row = entry.next_row();
      if (!alone && !is_split()) {
        scheduler_.stall();
      } else if (is_split() || std::exchange(entry.retried_row, row) == row) {
        end(entry, of_row(row, error));
      } else {
        needs_new_workspace_ = true;  // This one may be sized for rows that have left.
        return false;
      }
    }
  }
  workspace_->transfers.flush();
  return true;
}

void RunningBatch::remove(Row& row, bool keeps_pages) {
  if (workspace_) workspace_->prefill.remove(row);
  if (keeps_pages) held_.emplace_back(row.entry.request, std::move(row.cache));
  stepped_.erase(std::remove(stepped_.begin(), stepped_.end(), &row), stepped_.end());
  rows_.erase(std::find_if(rows_.begin(), rows_.end(), [&](auto& r) { return r.get() == &row; }));
}

// Pages go back first from conversations between their turns, then from streams that nobody reads,
// and then from the newest request. The last row that runs keeps its own.
bool RunningBatch::take_back(bool from_running) {
  if (is_split()) return false;
  if (!held_.empty()) return held_.pop_front(), true;
  const auto order = [](const std::unique_ptr<Row>& row) {
    return std::tuple(row->entry.is_paused(), row->request.id, row->serial);
  };
  const auto last = std::max_element(rows_.begin(), rows_.end(),
                                     [&](auto& a, auto& b) { return order(a) < order(b); });
  if (last == rows_.end()) return false;
  Row& row = **last;
  if (!row.entry.is_paused() && !(from_running && rows_.size() > 1)) return false;
  const SearchOptions& o = row.search.options;
  if (o.beams == 1 && o.rule == BeamRule::kV1) row.entry.preempted[row.number] = row;
  scheduler_.preempted(row.entry, row.number);
  if (!row.entry.is_paused()) scheduler_.stall();
  if (workspace_) workspace_->transfers.flush();
  remove(row, false);
  ++statistics_.preemptions;
  return true;
}

}  // namespace pf
