#include "core/export/exported_model.h"

#include <algorithm>

namespace pf {
namespace {

// It has no values yet.
Tensor read_tensor_record(Record& record) {
  Tensor tensor{};
  tensor.dtype = record.choice<pf_dtype>("dtype", kDtypeNames);
  const std::vector<int32_t> shape = record.integers("shape", 0, kMaxSize);
  require(shape.size() <= PF_MAX_RANK, "a tensor has ", shape.size(), " axes");
  record.require_all_read();
  tensor.rank = shape.size();
  std::copy(shape.begin(), shape.end(), tensor.shape);
  element_count(tensor);  // It refuses a size that would overflow.
  return tensor;
}

}  // namespace

// The description comes last, from its `model` record on.
void ExportedModel::read_records(const std::string& text) {
  const size_t end = text.find("\nmodel ");
  require(end != text.npos, "there is no description");
  description_ = text.substr(end + 1);
  const std::string head = text.substr(0, end);
  for (Record& record : parse_records(head.c_str())) {
    if (record.kind() == "export") {
      copies_decoder_ = record.flag("copy_decoder");
      table_tensors_ = record.flag("token_table") ? 2 : 0;
      padding_id_ = record.integer("padding_id", 0, kMaxSize, -1);
      record.require_all_read();
    } else if (record.kind() == "tensor") {
      tensors_.push_back(read_tensor_record(record));
    } else {
      searches_.add(record);
    }
  }
  require(static_cast<int>(tensors_.size()) > table_tensors_, "there are no weights");
}

ExportedModel::ExportedModel(const char* path, const char* given) {
  Options options(given);
  const int threads = options->integer("threads", 1, kMaxSize, 0);
  const bool may_draft = options->integer("draft", 0, 1, 1);
  for (std::string_view key : options->unread_keys())
    fail(PF_INVALID, "'", key, "' is not an option of a model; its options are threads and draft");

  const Folder folder(path);
  require(folder.lists(kModelFile), path, " holds a traced layer or a FasterGenerator, and not a ",
          "model that generates from ids; run its graph with Paddle");
  const std::string text = folder.read_text(kModelFile);
  try {
    read_records(text);
  } catch (const Error& error) {
    fail(error.status, folder.path_of(kModelFile), ": ", error.what());
  }
  values_.emplace(folder, tensors_);

  std::string request = copies_decoder_ && may_draft ? "session copy_decoder=1" : "session";
  if (threads) request += " threads=" + std::to_string(threads);
  pf_call call{};
  call.model = description_.c_str();
  call.request = request.c_str();
  call.weights = tensors_.data();
  call.weight_count = tensors_.size() - table_tensors_;
  call.device = PF_CPU;
  session_.emplace(call, nullptr);
}

// In a forked child, another thread of the parent may have left the session half changed.
std::shared_ptr<ExportedModel> ExportedModel::open(const char* folder, const char* options) {
  return {new ExportedModel(folder, options), [](ExportedModel* model) {
            if (!model->session_->is_parents()) delete model;
          }};
}

std::pair<int64_t, int> ExportedModel::submit(const int32_t* ids, int64_t length,
                                              const char* overrides, bool streams) {
  require(length >= 0, "length is ", length, "; it must not be negative");
  require(ids || length == 0, "ids is null");
  const ChosenSearch search = searches_.choose(overrides, streams);

  // As in Python, pad ids at one end of a row are padding.
  const auto is_token = [&](int32_t id) { return padding_id_ < 0 || id != padding_id_; };
  const int32_t *first = std::find_if(ids, ids + length, is_token), *last = ids + length;
  while (last > first && !is_token(last[-1])) --last;
  require(first == ids || last == ids + length, "the row starts and ends with the pad id ",
          padding_id_, ", so its padded end is unclear; leave the padding out");
  const int64_t width = last - first;
  Limit::source().check(width, "the row has ", width, " tokens");
  // A draw keeps its logits and about 40 bytes for each token of its source.
  if (search.draws > 1) {
    require_memory(Limit::megabytes(true),
                   product({search.draws, 40 * width + 4 * int64_t{session_->vocabulary()}}));
  }
  std::vector<int32_t> rows;
  for (int draw = 0; draw < search.draws; ++draw) rows.insert(rows.end(), first, last);

  std::string request =
      "generate" + search.fields + (streams ? " deliver=tokens" : " deliver=rows");
  std::vector<Tensor> inputs;
  const auto add = [&](const char* key, Tensor tensor, const void* data) {
    request += std::string(" ") + key + "=" + std::to_string(inputs.size());
    tensor.data = const_cast<void*>(data);
    inputs.push_back(tensor);
  };
  add("source", tensor_like(PF_INT32, {search.draws, width}), rows.data());
  if (search.seed) add("seeds", tensor_like(PF_INT64, {1}), &*search.seed);
  if (table_tensors_) {
    const Tensor* table = &tensors_.back() - 1;
    add("token_bytes", table[0], table[0].data);
    add("token_starts", table[1], table[1].data);
  }
  pf_call call{};
  call.request = request.c_str();
  call.inputs = inputs.data();
  call.input_count = inputs.size();
  return {session_->add(call), search.hypotheses};
}

}  // namespace pf
