#include "cuda/blas.h"

#include <cublas_v2.h>
#include <dlfcn.h>

#include <cstring>

namespace pf::cuda {
namespace {

struct Library {
  cublasStatus_t (*create)(cublasHandle_t*);
  cublasStatus_t (*set_stream)(cublasHandle_t, cudaStream_t);
  cublasStatus_t (*set_workspace)(cublasHandle_t, void*, size_t);
  cublasStatus_t (*gemm)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                         const void*, const void*, cudaDataType, int, long long, const void*,
                         cudaDataType, int, long long, const void*, void*, cudaDataType, int,
                         long long, int, cublasComputeType_t, cublasGemmAlgo_t);
};

// Looks for cuBLAS by file name on the loader's path, and then where the build found it.
Library open_library() {
  const char* name = std::strrchr(PF_CUBLAS_PATH, '/') + 1;
  void* module = dlopen(name, RTLD_NOW);
  if (!module) module = dlopen(PF_CUBLAS_PATH, RTLD_NOW);
  if (!module) fail(PF_FAILED, dlerror(), "; put the folder of ", name, " on LD_LIBRARY_PATH");
  Library library;
  const auto find = [&](auto& function, const char* symbol) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(module, symbol));
    if (!function) fail(PF_FAILED, name, " lacks ", symbol);
  };
  find(library.create, "cublasCreate_v2");
  find(library.set_stream, "cublasSetStream_v2");
  find(library.set_workspace, "cublasSetWorkspace_v2");
  find(library.gemm, "cublasGemmStridedBatchedEx");
  return library;
}

const Library& cublas() {
  static const Library library = open_library();
  return library;
}

void check_blas(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  const bool memory = status == CUBLAS_STATUS_ALLOC_FAILED;
  fail(memory ? PF_OUT_OF_MEMORY : PF_FAILED, "cuBLAS ",
       memory ? "ran out of GPU memory" : "failed", " while ", doing, " (status ",
       static_cast<int>(status), ")");
}

}  // namespace

void Blas::start() {
  if (!handle_) check_blas(cublas().create(&handle_), "starting");
}

void Blas::multiply(const Product& p, Launcher& launcher) {
  start();
  const Library& library = cublas();
  check_blas(library.set_stream(handle_, launcher.stream), "taking the stream");
  // Every product gets a workspace, so that cuBLAS allocates nothing while a graph is recorded.
  constexpr int64_t kWorkspaceBytes = 4 << 20;
  char* workspace = launcher.blas_workspace(kWorkspaceBytes);
  check_blas(library.set_workspace(handle_, workspace, kWorkspaceBytes), "taking its workspace");

  const Matrix& w = p.weight;
  const cudaDataType type = w.dtype == PF_FLOAT16    ? CUDA_R_16F
                            : w.dtype == PF_BFLOAT16 ? CUDA_R_16BF
                                                     : CUDA_R_32F;
  // cuBLAS is column-major, so it computes the transposes. Panels are the entries of a batch.
  const int columns = w.packed ? kPanel : w.out, panels = ceil_div(w.out, columns);
  check_blas(library.gemm(handle_, CUBLAS_OP_N, CUBLAS_OP_N, columns, p.rows, w.in, &p.scale,
                          w.data, type, static_cast<int>(w.row_stride()), w.panel_stride(), p.x,
                          type, static_cast<int>(p.x_stride), 0, &p.beta, p.y.data, CUDA_R_32F,
                          static_cast<int>(p.y.stride), kPanel, panels, CUBLAS_COMPUTE_32F,
                          CUBLAS_GEMM_DEFAULT),
             "multiplying");
}

}  // namespace pf::cuda
