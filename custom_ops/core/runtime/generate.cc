// pf_generate: one request, in a running batch of its own.
#include <algorithm>

#include "core/cache/layouts.h"
#include "core/runtime/running_batch.h"

namespace pf {
namespace {

// Paddle wants every output of an op, so those that mean nothing get one unset element.
void write_limits(Backend& backend, const GenerationRequest& r) {
  std::vector<int32_t> limits;
  for (const SentenceOptions& own : r.sentences) limits.push_back(own.max_new_tokens);
  backend.write_output(PF_LENGTHS, tensor_like(PF_INT32, {r.sources.sentences()}), limits);
  for (int output : {PF_IDS, PF_SCORES, PF_RUNNING, PF_LOG_PROBABILITIES}) {
    backend.allocate(output, tensor_like(PF_INT32, {1}));
  }
}

void write_outputs(Backend& backend, const GenerationRequest& r, std::vector<Output> outputs) {
  std::stable_sort(outputs.begin(), outputs.end(), [](auto& a, auto& b) { return a.row < b.row; });
  std::vector<int32_t> lengths;
  std::vector<float> scores;
  for (const Output& output : outputs) {
    lengths.push_back(output.ids.size());
    scores.push_back(output.score);
  }
  const int64_t longest = lengths.empty() ? 0 : *std::max_element(lengths.begin(), lengths.end());
  std::vector<int32_t> ids(lengths.size() * longest, r.options.fill_id);
  std::vector<float> log_probabilities(ids.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    std::copy_n(outputs[i].ids.begin(), lengths[i], ids.begin() + i * longest);
    std::copy_n(outputs[i].log_probabilities.begin(), lengths[i],
                log_probabilities.begin() + i * longest);
  }
  const auto write = [&](int output, int dtype, Shape shape, const auto& values) {
    backend.write_output(output, tensor_like(dtype, shape), values);
  };
  const int rows = r.sources.sentences(), returned = r.options.returned;
  write(PF_IDS, PF_INT32, {rows, returned, longest}, ids);
  write(PF_LENGTHS, PF_INT32, {rows, returned}, lengths);
  write(PF_SCORES, PF_FLOAT32, {rows, returned}, scores);
  write(PF_RUNNING, PF_INT32, {rows}, std::vector<int32_t>(rows));
  write(PF_LOG_PROBABILITIES, PF_FLOAT32, {rows, returned, longest}, log_probabilities);
}

}  // namespace

void generate(const Job& job) {
  Backend& backend = job.backend;
  const std::vector<Stack> stacks = read_model(job.call, backend);
  const bool check_only = job.request().flag("check_only");
  const auto request = std::make_shared<Request>(read_generation_request(job, stacks),
                                                 MemoryBounds{Limit::megabytes(backend.is_host())});
  backend.allocate(PF_STATE, tensor_like(PF_UINT8, {1}));
  if (check_only) return write_limits(backend, *request);
  require_room(*request, pool_shape(stacks.back()));
  request->floats = request->sources.as_float32(backend);

  RunningBatch batch(job.allocator, stacks, job.threads, INT_MAX);
  batch.add(request);
  while (!batch.is_empty()) batch.run(job.call.stream);
  std::vector<Output> outputs;
  for (Report& report : batch.take_reports()) {
    if (report.error) throw *report.error;
    std::move(report.outputs.begin(), report.outputs.end(), std::back_inserter(outputs));
  }
  write_outputs(backend, *request, std::move(outputs));
}

}  // namespace pf
