// The runtime's calls about the device itself, and its errors.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <utility>

#include "runtime.h"

using namespace timed;

static thread_local cudaError_t last_error;

cudaError_t timed::report(cudaError_t error) {
    if (error) last_error = error;
    return error;
}

template <typename T, typename V> static cudaError_t give(T *out, V value) {
    *out = value;
    return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorNotReady: return "device not ready";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorCapturedEvent: return "operation not permitted on an event last recorded in a capturing stream";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureIsolation: return "dependency created on uncaptured work in another stream";
    case cudaErrorStreamCaptureUnjoined: return "capturing stream has unjoined work";
    case cudaErrorStreamCaptureImplicit: return "the legacy stream would depend on a capturing stream";
    default: return "invalid use of the timed GPU";
    }
}

cudaError_t cudaDriverGetVersion(int *version) { return give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int *version) { return give(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int *count) { return give(count, 1); }
cudaError_t cudaGetDevice(int *device) { return give(device, 0); }
cudaError_t cudaSetDevice(int device) { return report(device ? cudaErrorInvalidDevice : cudaSuccess); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) { return give(can, 0); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    return give(greatest, -5);
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int length, int) {
    snprintf(id, length, "0000:%02x:00.0", gpu_index());
    return cudaSuccess;
}

// An A100: from the next generation on, torch launches some kernels through the driver's tensor maps.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int) {
    cudaDeviceProp &p = *properties = {};
    strcpy(p.name, "Timed GPU");
    p.uuid.bytes[3] = p.pciBusID = gpu_index();
    p.totalGlobalMem = gpu().total_bytes;
    p.major = 8;
    p.multiProcessorCount = 108;
    p.warpSize = 32;
    p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
    p.maxThreadsDim[2] = 64;
    p.maxGridSize[0] = INT32_MAX;
    p.maxGridSize[1] = p.maxGridSize[2] = 65535;
    p.maxThreadsPerMultiProcessor = 2048;
    p.maxBlocksPerMultiProcessor = 32;
    p.regsPerBlock = p.regsPerMultiprocessor = 65536;
    p.sharedMemPerBlock = 48 << 10;
    p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = 163 << 10;
    p.l2CacheSize = 40 << 20;
    p.unifiedAddressing = p.concurrentKernels = p.streamPrioritiesSupported = 1;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
    cudaDeviceProp p;
    cudaGetDeviceProperties(&p, device);
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return give(value, p.major);
    case cudaDevAttrMultiProcessorCount: return give(value, p.multiProcessorCount);
    case cudaDevAttrWarpSize: return give(value, p.warpSize);
    case cudaDevAttrMaxThreadsPerBlock: return give(value, p.maxThreadsPerBlock);
    case cudaDevAttrMaxGridDimX: return give(value, p.maxGridSize[0]);
    case cudaDevAttrMaxSharedMemoryPerBlock: return give(value, p.sharedMemPerBlock);
    case cudaDevAttrClockRate: return give(value, 2'000'000);
    default: return give(value, 0);
    }
}

cudaError_t cudaGetDriverEntryPointByVersion(
    const char *name, void **function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult *status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = reinterpret_cast<void *>(+[] { return cudaErrorNotSupported; });
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
