// The functions of paddle_fast_model.h, and those with which Python checks an export.
#include <algorithm>
#include <cstdio>

#include "core/api/guard.h"
#include "core/base/checksum.h"
#include "core/export/exported_model.h"

namespace pf {
namespace {

// There is room for a long path, and reporting a lack of memory takes none.
thread_local char last_error[4096 + PF_MESSAGE_SIZE];

template <class Work>
pf_status guarded(Work work) {
  const DefaultArithmetic arithmetic;
  return catching(
      work, [](const char* text) { std::snprintf(last_error, sizeof last_error, "%s", text); });
}

}  // namespace
}  // namespace pf

struct pf_model {
  std::shared_ptr<pf::ExportedModel> shared;
};

struct pf_request {
  const std::shared_ptr<pf::ExportedModel> model;
  const pf_token_callback on_token;
  void* const context;
  int64_t number = 0;
  int unfinished = 0;  // The hypotheses that are still to come.
  std::atomic<bool> is_cancelled{false};
  std::exception_ptr failure{};
  std::vector<pf::Output> outputs{};
  std::vector<pf_hypothesis> views{};

  void cancel() {
    is_cancelled = true;
    model->session().cancel(number, false);
  }

  void require_wanted() const {
    if (is_cancelled) pf::fail(PF_INTERRUPTED, "the request was cancelled");
  }

  // A stream's pieces are joined into its one hypothesis. No token follows a cancellation, not even
  // one that had been made already.
  void stream(const pf::Output& piece) {
    outputs.resize(1);
    pf::Output& whole = outputs[0];
    for (size_t i = 0; i < piece.ids.size() && !is_cancelled; ++i) {
      whole.ids.push_back(piece.ids[i]);
      whole.log_probabilities.push_back(piece.log_probabilities[i]);
      if (on_token(context, piece.ids[i], piece.log_probabilities[i]) != 0) cancel();
    }
    require_wanted();
    whole.score = piece.score;
    whole.reason = piece.reason;
  }

  void collect() {
    while (unfinished > 0) {
      if (on_token) require_wanted();
      for (pf::Output& output : model->session().take(number)) {
        if (on_token) stream(output);
        unfinished -= output.reason != PF_UNFINISHED;
        if (!on_token) outputs.push_back(std::move(output));
      }
    }
  }

  // The first failure is final, since results may have been taken and not kept.
  void wait() {
    if (failure) std::rethrow_exception(failure);
    try {
      collect();
    } catch (...) {
      failure = std::current_exception();
      cancel();
      throw;
    }
    if (!views.empty()) return;
    std::stable_sort(outputs.begin(), outputs.end(),
                     [](const auto& a, const auto& b) { return a.row < b.row; });
    views.reserve(outputs.size());
    for (const pf::Output& o : outputs) {
      views.push_back({o.ids.data(), o.log_probabilities.data(), static_cast<int32_t>(o.ids.size()),
                       o.score, o.reason});
    }
  }
};

int32_t pf_api_version() { return PF_API_VERSION; }
const char* pf_last_error() { return pf::last_error; }

uint32_t pf_checksum(uint32_t crc, const void* data, int64_t bytes) {
  return pf::crc32c(crc, data, bytes);
}

pf_status pf_folder_check_small_files(const char* path, uint32_t* weights_crc) {
  return pf::guarded([&] {
    const pf::Folder folder(path);
    folder.check_all_but_weights();
    folder.open(pf::kWeightsFile);
    *weights_crc = folder.checksum(pf::kWeightsFile).crc;
  });
}

pf_status pf_folder_check(const char* path) {
  return pf::guarded([&] {
    pf::require(path, "folder is null");
    const pf::Folder folder(path);
    folder.check_all_but_weights();
    folder.check(pf::kWeightsFile);
  });
}

pf_status pf_model_open(const char* folder, const char* options, pf_model** model) {
  return pf::guarded([&] {
    pf::require(model, "the place for the model is null");
    *model = nullptr;
    pf::require(folder, "folder is null");
    *model = new pf_model{pf::ExportedModel::open(folder, options)};
  });
}

void pf_model_close(pf_model* model) { delete model; }

pf_status pf_model_submit(pf_model* model, const int32_t* ids, int64_t length, const char* options,
                          pf_token_callback on_token, void* context, pf_request** request) {
  return pf::guarded([&] {
    pf::require(request, "the place for the request is null");
    *request = nullptr;
    pf::require(model, "model is null");
    std::unique_ptr<pf_request> made(new pf_request{model->shared, on_token, context});
    std::tie(made->number, made->unfinished) =
        model->shared->submit(ids, length, options, on_token != nullptr);
    *request = made.release();
  });
}

pf_status pf_request_wait(pf_request* request, const pf_hypothesis** hypotheses, int32_t* count) {
  if (hypotheses) *hypotheses = nullptr;
  if (count) *count = 0;
  return pf::guarded([&] {
    pf::require(request, "request is null");
    request->wait();
    if (hypotheses) *hypotheses = request->views.data();
    if (count) *count = request->views.size();
  });
}

void pf_request_cancel(pf_request* request) {
  if (request) pf::guarded([&] { request->cancel(); });
}

void pf_request_free(pf_request* request) {
  if (request) pf::guarded([&] { request->model->session().cancel(request->number, true); });
  delete request;
}
