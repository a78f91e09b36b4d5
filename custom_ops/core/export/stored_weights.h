// The tensors of an export's model.pdiparams, in host memory.
#pragma once

#include "core/base/tensor.h"
#include "core/export/folder.h"

namespace pf {

class StoredWeights {
 public:
  // Gives each of `tensors`, which are all that the file holds, its values. Checks every
  // data file of the folder meanwhile.
  StoredWeights(const Folder& folder, std::vector<Tensor>& tensors);

 private:
  std::shared_ptr<void> mapping_;
};

}  // namespace pf
