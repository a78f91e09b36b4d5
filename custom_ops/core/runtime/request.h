// A request in a running batch, and one of its rows.
#pragma once

#include <atomic>

#include "core/cache/row_cache.h"
#include "core/runtime/generation_request.h"
#include "core/runtime/scheduler.h"

namespace pf {

// How results reach the caller: each row as it finishes, each token as it is made, or all at once.
enum class Delivery { kRows, kTokens, kWhole };

// The bounds on a running batch's memory. Each request brings their present values.
struct MemoryBounds {
  Limit megabytes;
  int64_t shared_bytes = INT64_MAX;  // Rows start, and stay beside others, only within these.
  int64_t prefix_bytes = INT64_MAX;  // For prefixes that no request holds. 0 turns sharing off.
};

// Only the atomic members change once it has been added.
struct Request : GenerationRequest {
  // A stream goes on for so many runs after its reader has last asked.
  static constexpr int kMostUnreadRuns = 32;

  Request(GenerationRequest&& read, MemoryBounds bounds)
      : GenerationRequest(std::move(read)), memory(bounds) {}

  bool is_unread() const {
    return delivery == Delivery::kTokens && !awaited && unread_runs >= kMostUnreadRuns;
  }

  const MemoryBounds memory;
  int64_t id = 0;
  Delivery delivery = Delivery::kRows;
  RowQueue::Bounds bounds;
  // Its pages stay in the pool, whole, until it is released. So a later request finds any start of
  // its tokens, and finds the same on all ranks, whichever layers they have.
  bool holds = false;
  Clock::time_point deadline = Clock::time_point::max();

  // The sources' floats, or null. With `on_host`, they and the token texts point at these copies.
  const float* floats = nullptr;
  bool on_host = false;
  std::vector<float> host_floats;
  std::vector<uint8_t> host_token_bytes;
  std::vector<int32_t> host_token_starts;

  std::atomic<bool> cancelled{false}, released{false}, awaited{false};
  std::atomic<int> unread_runs{kMostUnreadRuns};
};

inline Error of_row(int row, const Error& error) {
  return {error.status, "row " + std::to_string(row) + ": " + error.what()};
}

// A hypothesis or, in a stream, its latest tokens.
struct Output {
  int32_t row;
  pf_finish_reason reason;
  float score;
  std::vector<int32_t> ids;
  std::vector<float> log_probabilities;
};

// The host's copy of what a row has made so far. With it, a row that has one beam under the rule v1
// goes on after it has given its memory back. Any other starts again.
struct Trail {
  Progress progress;
  Hypothesis live;
  std::vector<int32_t> tokens;  // The prompt and, with one beam, the new tokens.
  std::vector<float> log_probabilities;
  int delivered = 0;  // The new tokens that a stream has been given.
};

// What the batch keeps about a request that has not ended.
struct Entry : RowQueue {
  explicit Entry(std::shared_ptr<Request> added)
      : RowQueue(added->sources.length, added->options.beams, added->bounds),
        request(std::move(added)) {}

  const std::shared_ptr<Request> request;
  bool has_had_company = false;
  int retried_row = -1;            // It was alone, and lacked the memory to start.
  int64_t latest_job = 0;          // The number of the encoder's latest pass with any of its rows.
  std::map<int, Trail> preempted;  // By row.

  // The request's arrays in back-end memory, once its first row has started.
  bool is_resident = false;
  const int32_t* words = nullptr;
  const float* floats = nullptr;
  TokenTexts token_texts{};
  std::vector<std::shared_ptr<void>> copies;
};

struct Row : Trail {
  enum class Stage { kToEncode, kEncoding, kReading, kDecoding };

  Row(Entry& of, int row, int64_t started, KvPool& pool)
      : entry(of),
        request(*of.request),
        number(row),
        serial(started),
        cache(std::make_unique<RowCache>(pool, !request.holds)) {}

  // The index of the token that the next step reads.
  int position() const { return search.sentence.prompt_length - 1 + progress.step; }

  Entry& entry;
  const Request& request;
  const int number;
  const int64_t serial;  // Counts the rows that the batch has started.
  Stage stage = Stage::kReading;
  std::unique_ptr<RowCache> cache;
  int longest_piece = INT_MAX;  // Less if its passes have needed too much memory.
  int retried_at = -1;          // The position at which it was alone, and ran out of memory.
  int granted = 0;              // The slot tables are filled up to this position.
  Search search{};
  Buffer search_memory;
};

}  // namespace pf
