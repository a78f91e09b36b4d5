// An exported folder's model, with the session in which its requests run.
#pragma once

#include "core/export/searches.h"
#include "core/export/stored_weights.h"
#include "core/runtime/session.h"

namespace pf {

class ExportedModel {
 public:
  static std::shared_ptr<ExportedModel> open(const char* folder, const char* options);

  // Adds a request for one row of ids to the session. Returns its number, and how many
  // hypotheses it makes.
  std::pair<int64_t, int> submit(const int32_t* ids, int64_t length, const char* overrides,
                                 bool streams);
  Session& session() { return *session_; }

 private:
  ExportedModel(const char* folder, const char* options);
  void read_records(const std::string& text);

  std::string description_;
  std::vector<Tensor> tensors_;  // The weights, and then any token table.
  int table_tensors_ = 0;
  bool copies_decoder_ = false;
  int padding_id_ = -1;
  Searches searches_;
  std::optional<StoredWeights> values_;
  std::optional<Session> session_;
};

}  // namespace pf
