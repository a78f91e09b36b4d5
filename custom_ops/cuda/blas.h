// cuBLAS is opened on first use, so a program that stays on the CPU neither loads nor needs it.
#pragma once

#include "cuda/launcher.h"

struct cublasContext;

namespace pf::cuda {

// y = scale * x @ weight + beta * y, summed in float32. x [rows, in] has the weights' dtype. A
// packed matrix writes whole panels of y.
struct Product {
  const void* x;
  int64_t x_stride;
  Rows y;
  int rows;
  Matrix weight;
  float scale, beta;
};

// A cuBLAS handle. It serves one device, and one thread at a time.
class Blas {
 public:
  void start();
  void multiply(const Product& product, Launcher& launcher);

 private:
  cublasContext* handle_ = nullptr;
};

}  // namespace pf::cuda
