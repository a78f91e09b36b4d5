// A plain stand-in for the one cuBLAS product that the back end uses.
#include <cublas_v2.h>

#include <vector>

#include "cpu/half.h"
#include "emulator.h"

struct cublasContext {
  cudaStream_t stream = nullptr;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

#pragma GCC visibility push(default)
extern "C" {

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

// As in cuBLAS, this forgets the workspace.
cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  *handle = {stream};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(workspace) % 256 != 0) return CUBLAS_STATUS_INVALID_VALUE;
  *handle = {handle->stream, workspace, bytes};
  return CUBLAS_STATUS_SUCCESS;
}

// Column-major: c [m, n] = alpha * a [m, k] @ b [k, n] + beta * c, for each entry of the batch.
cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t,
                                          cublasOperation_t, int m, int n, int k, const void* alpha,
                                          const void* a, cudaDataType a_type, int lda,
                                          long long a_stride, const void* b, cudaDataType b_type,
                                          int ldb, long long b_stride, const void* beta, void* c,
                                          cudaDataType c_type, int ldc, long long c_stride,
                                          int batch, cublasComputeType_t, cublasGemmAlgo_t) {
  if (a_type != b_type || c_type != CUDA_R_32F || lda < m || ldb < k || ldc < m ||
      !handle->workspace || (a_type == CUDA_R_16BF && emulation::capability() < 8)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const float scale = *static_cast<const float*>(alpha), keep = *static_cast<const float*>(beta);
  const int dtype = a_type == CUDA_R_16F    ? PF_FLOAT16
                    : a_type == CUDA_R_16BF ? PF_BFLOAT16
                                            : PF_FLOAT32;
  const int64_t size = a_type == CUDA_R_32F ? 4 : 2;
  const emulation::Lock lock(emulation::mutex());
  const auto memory = [&](const void* first, int64_t stride, int64_t last, int64_t element_bytes) {
    return emulation::allocation_of(first, ((batch - 1) * stride + last) * element_bytes);
  };
  emulation::Allocation* output = memory(c, c_stride, (n - 1) * int64_t{ldc} + m, sizeof(float));
  if (!output || !memory(a, a_stride, (k - 1) * int64_t{lda} + m, size) ||
      !memory(b, b_stride, (n - 1) * int64_t{ldb} + k, size) ||
      !emulation::allocation_of(handle->workspace, handle->workspace_bytes)) {
    emulation::fault("out-of-bounds operand of cuBLAS");
  }
  output->computed = true;
  char* last_of_workspace = static_cast<char*>(handle->workspace) + handle->workspace_bytes - 1;
  emulation::enqueue_launch(handle->stream, [=] {
    *last_of_workspace = -1;
    pf::cpu::with_type(dtype, [&](auto type) {
      using T = decltype(type);
      for (int entry = 0; entry < batch; ++entry) {
        for (int64_t j = 0; j < n; ++j) {
          std::vector<float> sums(m);
          for (int64_t p = 0; p < k; ++p) {
            const float x =
                pf::cpu::widen(static_cast<const T*>(b)[entry * b_stride + j * ldb + p]);
            const T* column = static_cast<const T*>(a) + entry * a_stride + p * lda;
            for (int i = 0; i < m; ++i) sums[i] += x * pf::cpu::widen(column[i]);
          }
          float* out = static_cast<float*>(c) + entry * c_stride + j * ldc;
          for (int i = 0; i < m; ++i) out[i] = scale * sums[i] + (keep == 0 ? 0 : keep * out[i]);
        }
      }
    });
  });
  return CUBLAS_STATUS_SUCCESS;
}
}
#pragma GCC visibility pop
