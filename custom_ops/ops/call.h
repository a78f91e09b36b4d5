// Hands Paddle's tensors, its stream and its allocator to one function of the core.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "devices.h"
#include "errors.h"

namespace {

using Tensors = std::vector<paddle::Tensor>;
using Shape = std::vector<int64_t>;
using Shapes = std::vector<Shape>;
using Dtype = paddle::DataType;
using Dtypes = std::vector<Dtype>;

// In the order of pf_dtype.
const Dtype kDtypes[] = {Dtype::FLOAT32, Dtype::FLOAT16, Dtype::BFLOAT16,
                         Dtype::INT32,   Dtype::INT64,   Dtype::UINT8};

template <class T>
const T& first(const std::vector<T>& list) {
  if (list.empty()) fail(PF_INVALID, "an op needs at least one weight and one input");
  return list[0];
}

// One line of a description or a request (docs/formats.md). Only the core refuses a malformed one.
struct Record {
  std::string kind;
  std::map<std::string, std::string> fields;

  // The field's value, or -1 if the record lacks the field.
  int64_t number(const std::string& key) const {
    const auto found = fields.find(key);
    return found == fields.end() ? -1 : std::atoll(found->second.c_str());
  }
};

std::vector<Record> read_records(const std::string& text) {
  std::vector<Record> records;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    Record& record = records.emplace_back();
    words >> record.kind;
    for (std::string key; std::getline(words >> std::ws, key, '=');) {
      std::getline(words, record.fields[key], ' ');
    }
  }
  return records;
}

// Whether the request names an input as a cache, which the core may write.
bool is_written(const std::string& request, int64_t input) {
  const std::vector<Record> records = read_records(request);
  return std::any_of(records.begin(), records.end(), [&](const Record& record) {
    return record.kind == "cache" &&
           (record.number("keys") == input || record.number("values") == input);
  });
}

// Paddle 2's headers have no getter for a tensor's memory.
struct Memory : phi::DenseTensor {
  static const std::shared_ptr<phi::Allocation>& of(const paddle::Tensor& tensor) {
    return dense(tensor).*&Memory::holder_;
  }
};

// One call into the core, on the device of the weights. It owns all that the core allocates.
class Call {
 public:
  Call(const Tensors& weights, const std::string& model, const std::string& request)
      : device(first(weights).place()), model_(model), request_(request) {
    for (const auto& tensor : weights) {
      weights_.push_back(view(tensor));
      require_here("a weight", tensor);
    }
  }

  // Appends an input. If it is elsewhere, the core gets a copy.
  void add(const paddle::Tensor& tensor) { inputs_.push_back(view(device.fetch(tensor))); }

  // The core may write those of `inputs` that the request says.
  Tensors run(pf_status (*entry)(pf_call*), const Tensors& inputs = {}) {
    for (const auto& tensor : inputs) {
      if (device.is_elsewhere(tensor) && is_written(request_, inputs_.size())) {
        require_here("a cache, which is written in place,", tensor);
      }
      add(tensor);
    }
    if (const pf_status status = entry(&arguments()); status != PF_OK) fail(status, call_.message);
    return outputs_;
  }

  pf_call& arguments() {
    call_.model = model_.c_str();
    call_.request = request_.c_str();
    call_.device = device.ordinal();
    call_.stream = device.stream();
    call_.weights = weights_.data();
    call_.weight_count = static_cast<int32_t>(weights_.size());
    call_.inputs = inputs_.data();
    call_.input_count = static_cast<int32_t>(inputs_.size());
    call_.allocate = allocate;
    call_.owner = this;
    return call_;
  }

  // The memory of the weights and the inputs.
  const std::vector<std::shared_ptr<phi::Allocation>>& held() const { return held_; }

  const Device device;

 private:
  void require_here(const char* what, const paddle::Tensor& tensor) const {
    if (!device.is_elsewhere(tensor)) return;
    fail(PF_INVALID, what, " is on ", tensor.place(), " and the first weight on ", device.place,
         "; they must be on one device");
  }

  // Holds the memory, which a signal handler or another thread may take from the tensor meanwhile.
  pf_tensor view(const paddle::Tensor& tensor) {
    const Shape shape = tensor.shape();
    const Dtype* dtype = std::find(std::begin(kDtypes), std::end(kDtypes), tensor.dtype());
    if (dtype == std::end(kDtypes)) {
      fail(PF_INVALID, "a tensor is ", tensor.dtype(),
           "; numbers must be float32, float16 or bfloat16, and ids int32 or int64");
    }
    if (shape.size() > PF_MAX_RANK) fail(PF_INVALID, "a tensor has ", shape.size(), " axes");
    pf_tensor result{
        nullptr, static_cast<int32_t>(dtype - kDtypes), static_cast<int32_t>(shape.size()), {}};
    std::copy(shape.begin(), shape.end(), result.shape);
    if (tensor.numel() == 0) return result;
    if (!tensor.initialized()) fail(PF_INVALID, "a tensor holds no values");
    result.data = const_cast<void*>(tensor.data());
    if (tensor.is_dense_tensor()) held_.push_back(Memory::of(tensor));
    return result;
  }

  // Paddle's CPU allocator is posix_memalign, whose freed blocks never fit a request of the same
  // size. So every call would fault in new pages, or move on through the heap.
  void* host_scratch(const pf_tensor& like) {
    constexpr uintptr_t kLine = 64;
    size_t bytes = phi::SizeOf(kDtypes[like.dtype]);
    for (int axis = 0; axis < like.rank; ++axis) bytes *= like.shape[axis];
    char* block = scratch_.emplace_back(std::unique_ptr<char[]>(new char[bytes + kLine])).get();
    return block + -reinterpret_cast<uintptr_t>(block) % kLine;
  }

  static void* allocate(void* owner, int32_t output, const pf_tensor* like) {
    Call& self = *static_cast<Call*>(owner);
    try {
      if (output == PF_SCRATCH && is_cpu(self.device.place)) return self.host_scratch(*like);
      paddle::Tensor tensor = self.device.new_tensor(Shape(like->shape, like->shape + like->rank),
                                                     kDtypes[like->dtype]);
      if (output == PF_SCRATCH) {
        self.held_.push_back(Memory::of(tensor));
      } else {
        self.outputs_.resize(std::max<size_t>(self.outputs_.size(), output + 1));
        self.outputs_[output] = tensor;
      }
      return tensor.numel() == 0 ? nullptr : tensor.data();
    } catch (const std::exception&) {
      return nullptr;  // The core reports how much it asked for.
    }
  }

  pf_call call_{};
  const std::string model_, request_;
  std::vector<pf_tensor> weights_, inputs_;
  Tensors outputs_;
  std::vector<std::shared_ptr<phi::Allocation>> held_;
  std::vector<std::unique_ptr<char[]>> scratch_;
};

}  // namespace
