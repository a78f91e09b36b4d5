// The work behind each function of the C interface.
#pragma once

#include "core/base/record.h"
#include "core/kernels/backend.h"

namespace pf {

// A call with its request parsed and its back end chosen.
struct Job {
  const pf_call& call;
  Allocator& allocator;
  Backend& backend;
  int threads;  // Zero for the default.
  std::vector<Record>& records;
  TensorList& inputs;

  Record& request() const { return records[0]; }

  // Called before any work, so that a field or input that would be ignored is an error instead.
  void require_all_read() const {
    for (const Record& record : records) record.require_all_read();
    inputs.require_all_used();
  }
};

// A field's one value, or its value for each sentence. `values` is empty if the field is absent.
template <class T>
std::vector<T> spread(const char* key, std::vector<T> values, int sentences, T fallback) {
  if (values.size() <= 1) return std::vector<T>(sentences, values.empty() ? fallback : values[0]);
  require(static_cast<int>(values.size()) == sentences, key, " has ", values.size(),
          " values; it needs one, or one for each of the ", sentences, " rows");
  return values;
}

void forward(const Job& job);
void generate(const Job& job);
void score(const Job& job);
void run_kernel(const Job& job);

}  // namespace pf
