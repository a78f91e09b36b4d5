#include "core/runtime/prefill.h"

#include <algorithm>

namespace pf {
namespace {

using Seconds = std::chrono::duration<double>;

// How long others wait for a pass of prompts, and for some sublayers of an encoder.
constexpr Seconds kPassTime{0.12};
constexpr std::chrono::milliseconds kEncoderTime{100};
// Below this many tokens a pass is bound by reading the weights, and so takes hardly less time.
constexpr int kFewestTokens = 16;

}  // namespace

Prefill::Prefill(Backend& backend, const std::vector<Stack>& stacks)
    : backend_(backend),
      stacks_(stacks),
      source_tokens_(stacks[0].tokens_per_pass(backend)),
      prompt_tokens_(stacks.back().tokens_per_pass(backend)),
      short_tokens_(backend.is_host() ? ceil_div(prompt_tokens_, 4) : prompt_tokens_) {}

// A request has one job at a time, which bounds the encoder's buffers. The request whose last job
// lies furthest back comes first.
Prefill::Job* Prefill::start_job(const std::vector<Row*>& rows) {
  std::vector<Row*> waiting;
  for (Row* row : rows) {
    if (row->stage != Row::Stage::kToEncode) continue;
    const auto is_its = [&](const Job& job) { return job.number == row->entry.latest_job; };
    if (std::none_of(jobs_.begin(), jobs_.end(), is_its)) waiting.push_back(row);
  }
  if (waiting.empty()) return nullptr;
  std::stable_sort(waiting.begin(), waiting.end(), [](const Row* a, const Row* b) {
    return a->entry.latest_job < b->entry.latest_job;
  });
  Job& job = jobs_.emplace_front();
  job.number = ++started_jobs_;
  int tokens = 0;
  for (Row* row : waiting) {
    const int length = row->search.sentence.memory_length;
    if (tokens > 0 && tokens + length > source_tokens_) continue;
    tokens += length;
    row->stage = Row::Stage::kEncoding;
    row->entry.latest_job = job.number;
    job.rows.push_back(row);
  }
  return &job;
}

// New jobs, which mostly end in one turn, alternate with the ones in progress.
Prefill::Job* Prefill::next_job(const std::vector<Row*>& rows) {
  const auto runs = [](const Job& job) {
    return std::any_of(job.rows.begin(), job.rows.end(),
                       [](const Row* row) { return !row->entry.is_paused(); });
  };
  const auto old = std::find_if(jobs_.begin(), jobs_.end(), runs);
  Job* job = old == jobs_.end() || !was_new_job_ ? start_job(rows) : nullptr;
  was_new_job_ = job;
  return job || old == jobs_.end() ? job : &*old;
}

void Prefill::encode(Job& job, const std::vector<KeyValues>& caches) {
  const auto own = std::find_if(jobs_.begin(), jobs_.end(), [&](Job& j) { return &j == &job; });
  const auto end = [&](Row::Stage stage) {
    for (Row* row : job.rows) row->stage = stage;
    jobs_.erase(own);
  };
  try {
    if (!job.encoding) {
      std::vector<Encoding::Source> sources;
      for (const Row* row : job.rows) {
        sources.push_back({&row->request.sources, row->entry.floats, row->number,
                           row->search.sentence.memory_block});
      }
      job.encoding = std::make_unique<Encoding>(backend_, stacks_, sources);
    }
    if (!job.encoding->advance(caches, Clock::now() + kEncoderTime)) {
      return jobs_.splice(jobs_.end(), jobs_, own);
    }
  } catch (...) {
    end(Row::Stage::kToEncode);
    throw;
  }
  end(Row::Stage::kReading);
}

// The row's block may go to another, so the job must not write it. Its other rows start again.
void Prefill::remove(const Row& row) {
  if (row.stage != Row::Stage::kEncoding) return;
  const auto job = std::find_if(jobs_.begin(), jobs_.end(), [&](const Job& each) {
    return std::find(each.rows.begin(), each.rows.end(), &row) != each.rows.end();
  });
  for (Row* other : job->rows) other->stage = Row::Stage::kToEncode;
  jobs_.erase(job);
}

std::vector<Piece> Prefill::next_pieces(const std::vector<Row*>& rows, bool in_company, bool mixes,
                                        std::vector<Row*>& ready) {
  std::vector<Row*> reading;
  std::map<const Entry*, int64_t> unread;  // For each request.
  int64_t total = 0;
  for (Row* row : rows) {
    if (row->stage != Row::Stage::kReading) continue;
    const int left = row->position() - row->cache->first_unread();
    reading.push_back(row);
    total += left, unread[&row->entry] += left;
    in_company |= row->entry.has_had_company;
  }
  if (reading.empty()) return {};
  // The passes are of equal size: a short last one would read all the weights for a few tokens.
  // Beside a large step, they are at least as large as that.
  const int most = in_company ? std::max<int>(short_tokens_, ready.size()) : prompt_tokens_;
  int room = ceil_div(total, std::max<int64_t>(ceil_div(total, most), 1));
  // The request with the least to read goes first, but a quarter of the pass is the oldest row's.
  const Row* oldest = reading[0];
  int reserved = std::min(room / 4, oldest->position() - oldest->cache->first_unread());
  std::stable_sort(reading.begin(), reading.end(), [&](const Row* a, const Row* b) {
    return unread[&a->entry] < unread[&b->entry];
  });
  std::vector<Piece> pieces;
  for (Row* row : reading) {
    const int from = row->cache->first_unread(), last = row->position();
    // Tokens that see each other are read together. If the step's token is among them, and the
    // step comes later, it is computed in both places.
    const int block = from == 0 ? row->request.sources.bidirectional[row->number] : 0;
    const int together = std::min(block, last + (!mixes && last > 0));
    if (row == oldest) reserved = 0;
    const int own_room = std::clamp(room - reserved, 0, row->longest_piece);
    if (together > own_room && row != oldest && !pieces.empty()) continue;
    const int to = std::max(std::min(from + own_room, last), together);
    if (to > from) {
      row->cache->promise(from, to);
      pieces.push_back({row, from, to});
      room = std::max(room - (to - from), 0);
    }
    if (to >= last) ready.push_back(row);
  }
  return pieces;
}

bool Prefill::is_long(const std::vector<Piece>& pieces) const {
  return tokens_of(pieces) > short_tokens_ * 3 / 2;
}

// Tokens cost more as a prompt goes on, so the latest pass tells best. Only the CPU's time is
// known.
void Prefill::timed(const std::vector<Piece>& pieces, Clock::duration pass) {
  const int tokens = tokens_of(pieces);
  if (!backend_.is_host() || 2 * tokens < short_tokens_) return;
  const double fitting = tokens * (kPassTime / std::max(Seconds(pass), Seconds(1e-6)));
  short_tokens_ = std::min<double>(std::max<double>(fitting, kFewestTokens), prompt_tokens_);
}

}  // namespace pf
