// Decides what fills the caches between two steps: which sources are encoded, and which pieces of
// prompts are read. A lone request gets the passes that suit the processor best. In company they
// are short, since every other request waits for them.
#pragma once

#include <list>

#include "core/runtime/decoder_pass.h"
#include "core/runtime/encoding.h"

namespace pf {

class Prefill {
 public:
  // Rows that are encoded in one pass.
  struct Job {
    int64_t number;
    std::vector<Row*> rows;
    std::unique_ptr<Encoding> encoding;
  };

  Prefill(Backend& backend, const std::vector<Stack>& stacks);

  // The job whose turn it is, or null. `rows` are those that run, in the order of their start.
  Job* next_job(const std::vector<Row*>& rows);
  // Runs the job for a short while. After an exception its rows start again.
  void encode(Job& job, const std::vector<KeyValues>& caches);
  void remove(const Row& row);

  // Promises the next pass's pieces. A row whose cache they complete is added to `ready`. If the
  // pass `mixes`, such a row's last token comes with the step.
  std::vector<Piece> next_pieces(const std::vector<Row*>& rows, bool in_company, bool mixes,
                                 std::vector<Row*>& ready);
  // Whether a newcomer would wait too long for a pass of these pieces.
  bool is_long(const std::vector<Piece>& pieces) const;
  void timed(const std::vector<Piece>& pieces, Clock::duration pass);

 private:
  Job* start_job(const std::vector<Row*>& rows);

  Backend& backend_;
  const std::vector<Stack>& stacks_;
  const int source_tokens_, prompt_tokens_;  // The most of a pass.
  int short_tokens_;                         // The most of a pass in company.
  std::list<Job> jobs_;                      // The next to go on is the first.
  int64_t started_jobs_ = 0;
  bool was_new_job_ = false;
};

}  // namespace pf
