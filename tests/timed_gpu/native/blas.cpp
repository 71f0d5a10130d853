// Matrix products of cuBLAS and cuBLASLt, which last as long as their size says, in any precision.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <cstring>

#include "capture.h"

using namespace timed;

struct cublasContext {
    cudaStream_t stream = nullptr;
    cublasMath_t math = CUBLAS_DEFAULT_MATH;
};

namespace {

// 10 TFLOP/s. jobs/training.py sizes its batches by it.
constexpr double FLOPS_PER_NS = 10'000;
constexpr cublasStatus_t OK = CUBLAS_STATUS_SUCCESS;

struct Layout {
    double rows, columns;
    int32_t batches = 1;
};

cublasStatus_t multiply(cudaStream_t stream, double m, double n, double k, double batches = 1) {
    Lock lock = lock_device();
    Time length = 10 * MICROSECOND + Time(2 * m * n * k * batches / FLOPS_PER_NS);
    return launch(lock, stream_of(stream), kernel("timed_sgemm", length)) ? CUBLAS_STATUS_EXECUTION_FAILED : OK;
}

Layout *layout_of(cublasLtMatrixLayout_t handle) { return reinterpret_cast<Layout *>(handle); }

}  // namespace

using Op = cublasOperation_t;

cublasStatus_t cublasCreate(cublasHandle_t *handle) { return *handle = new cublasContext, OK; }
cublasStatus_t cublasDestroy(cublasHandle_t handle) { return delete handle, OK; }
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) { return handle->stream = stream, OK; }
cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) { return handle->math = mode, OK; }
cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t *mode) { return *mode = handle->math, OK; }
cublasStatus_t cublasSetWorkspace(cublasHandle_t, void *, size_t) { return OK; }

cublasStatus_t cublasSgemm(
    cublasHandle_t handle, Op, Op, int m, int n, int k, const float *, const float *, int, const float *, int,
    const float *, float *, int) {
    return multiply(handle->stream, m, n, k);
}

cublasStatus_t cublasSgemmStridedBatched(
    cublasHandle_t handle, Op, Op, int m, int n, int k, const float *, const float *, int, long long, const float *,
    int, long long, const float *, float *, int, long long, int batches) {
    return multiply(handle->stream, m, n, k, batches);
}

cublasStatus_t cublasGemmEx(
    cublasHandle_t handle, Op, Op, int m, int n, int k, const void *, const void *, cudaDataType, int, const void *,
    cudaDataType, int, const void *, void *, cudaDataType, int, cublasComputeType_t, cublasGemmAlgo_t) {
    return multiply(handle->stream, m, n, k);
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, Op, Op, int m, int n, int k, const void *, const void *, cudaDataType, int, long long,
    const void *, cudaDataType, int, long long, const void *, void *, cudaDataType, int, long long, int batches,
    cublasComputeType_t, cublasGemmAlgo_t) {
    return multiply(handle->stream, m, n, k, batches);
}

cublasStatus_t cublasLtMatrixLayoutCreate(
    cublasLtMatrixLayout_t *handle, cudaDataType, uint64_t rows, uint64_t columns, int64_t) {
    *handle = reinterpret_cast<cublasLtMatrixLayout_t>(new Layout{double(rows), double(columns)});
    return OK;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(
    cublasLtMatrixLayout_t handle, cublasLtMatrixLayoutAttribute_t attribute, const void *value, size_t) {
    if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) memcpy(&layout_of(handle)->batches, value, sizeof(int32_t));
    return OK;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) { return delete layout_of(handle), OK; }

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
    cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int, cublasLtMatmulHeuristicResult_t results[], int *count) {
    results[0] = {};
    *count = 1;
    return OK;
}

cublasStatus_t cublasLtMatmul(
    cublasLtHandle_t, cublasLtMatmulDesc_t, const void *, const void *, cublasLtMatrixLayout_t a, const void *,
    cublasLtMatrixLayout_t, const void *, const void *, cublasLtMatrixLayout_t, void *, cublasLtMatrixLayout_t d,
    const cublasLtMatmulAlgo_t *, void *, size_t, cudaStream_t stream) {
    // A has m times k elements, whether it is transposed or not.
    Layout &left = *layout_of(a), &result = *layout_of(d);
    return multiply(stream, left.rows, left.columns, result.columns, result.batches);
}
