// The one generation loop. Requests join and leave it between runs, and share each pass.
#pragma once

#include "core/base/interrupt.h"
#include "core/runtime/drafter.h"
#include "core/runtime/prefill.h"

namespace pf {

// What a run has for one request.
struct Report {
  int64_t request;
  std::vector<Output> outputs;
  bool is_last = false;
  std::optional<Error> error{};
};

// Counts since the batch was made, and what it holds now.
struct Statistics {
  int64_t runs = 0, prompt_tokens = 0, most_rows = 0, preemptions = 0;
  int64_t rows = 0, pages = 0, sources = 0, bytes = 0, has_copy = 0;
};

// Only `ring` and `is_split` may be called while another thread is in a method.
class RunningBatch final : Interrupter {
 public:
  RunningBatch(Allocator& allocator, const std::vector<Stack>& stacks, int threads, int most_beams);

  Drafter& drafter() { return drafter_; }
  bool is_empty() const { return entries_.empty(); }
  bool is_split() const { return stacks_.back().split.world() > 1; }
  Statistics statistics() const;

  void add(std::shared_ptr<Request> request);
  // Ends the requests that are cancelled or late, and frees what released ones hold.
  void sweep();
  // Starts the rows that may start, fills caches for a while, and takes a step or, on a GPU,
  // several. Only PF_INTERRUPTED is thrown, and then the batch can go on. Other errors end their
  // requests.
  void run(void* stream);
  std::vector<Report> take_reports() { return std::exchange(reports_, {}); }

  // Tells a pass in progress that a request was cancelled or, with `arrival`, that one waits.
  void ring(bool arrival) { (arrival ? arrived_ : rung_) = true; }
  void clear_arrival() { arrived_ = false; }

 private:
  // What the batch needs only while it has requests.
  struct Workspace {
    Workspace(RunningBatch& batch);

    const std::unique_ptr<Backend> backend;
    Transfers transfers;
    DecoderPass pass;
    Prefill prefill;
  };

  // running_batch.cc
  void work();
  void decode(std::vector<Row*> rows, const std::vector<Piece>& pieces, bool in_company);
  void collect();
  void recover(const Error& error);
  void begin(const std::vector<Row*>& rows, bool is_long);
  bool interrupts() override;
  Report& report_for(const Entry& entry);
  void end(Entry& entry, std::optional<Error> error);
  void close_workspace();

  // admission.cc
  bool admit();
  void start(Entry& entry);
  void remove(Row& row, bool keeps_pages);
  bool take_back(bool from_running);

  Allocator& allocator_;
  const std::vector<Stack>& stacks_;
  const int threads_;
  KvPool pool_;
  Scheduler scheduler_;
  Drafter drafter_;
  int64_t shared_bytes_ = INT64_MAX;

  std::list<Entry> entries_;                // The oldest first.
  std::vector<std::unique_ptr<Row>> rows_;  // In the order of their start.
  int64_t started_ = 0;
  bool has_had_company_ = false;
  // The pages of requests that have ended, but hold them.
  std::list<std::pair<std::shared_ptr<Request>, std::unique_ptr<RowCache>>> held_;
  std::unique_ptr<Workspace> workspace_;
  bool needs_new_workspace_ = false;
  bool has_shrunk_ = false;    // A request has ended since the last sweep.
  std::vector<Row*> stepped_;  // Their trails may be behind, by up to so many tokens:
  int stepped_tokens_ = 0;
  std::vector<Report> reports_;
  Statistics statistics_;

  // The pass in progress, and whether to give it up.
  std::vector<const Request*> takers_;
  Clock::time_point earliest_deadline_;
  bool is_long_ = false, gave_up_ = false, gave_up_last_ = false;
  std::atomic<bool> rung_{false}, arrived_{false};
};

// Fails if a row cannot fit even alone, and with the model ending it as soon as it may.
void require_room(const Request& request, const PoolShape& shape);

}  // namespace pf
