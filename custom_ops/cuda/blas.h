// cuBLAS, opened on first use: a program that stays on the CPU never maps it, or misses it.
#pragma once

#include "cuda/launcher.h"

struct cublasContext;

namespace pf::cuda {

// y = scale * x @ weight + keep * y, summed in float32. x [rows, in] has the weights' dtype. A
// packed matrix writes whole panels of y.
struct Product {
  const void* x;
  int64_t x_stride;
  Rows y;
  int rows;
  Matrix weight;
  float scale, keep;
};

// For one device, and one thread at a time.
class Blas {
 public:
  void start();
  void multiply(const Product& product, Launcher& launcher);

 private:
  cublasContext* handle_ = nullptr;
};

}  // namespace pf::cuda
