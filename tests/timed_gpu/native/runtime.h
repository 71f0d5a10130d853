// Shared by the files of the CUDA runtime's stand-in.
#pragma once
#include <cuda_runtime_api.h>

#include "capture.h"

namespace timed {

// Keep an error for cudaGetLastError, and return it.
cudaError_t report(cudaError_t error);

}  // namespace timed

#define TRY(call) \
    do { \
        if (cudaError_t failed = (call)) return timed::report(failed); \
    } while (0)
