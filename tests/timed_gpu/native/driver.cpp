// The few driver calls that torch makes: its context, the capture mode, and the virtual memory of expandable segments.
#include <cuda.h>
#include <sys/mman.h>

#include <utility>

#include "capture.h"
#include "memory.h"

using namespace timed;

static CUcontext the_context() {
    static char context;
    return reinterpret_cast<CUcontext>(&context);
}

template <typename T, typename V> static CUresult give(T *out, V value) {
    *out = value;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char **text) { return give(text, "error in the timed GPU's driver"); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute, CUdevice) { return give(value, 0); }
CUresult cuCtxGetCurrent(CUcontext *context) { return give(context, the_context()); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) { return give(context, the_context()); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *flags, int *active) {
    *flags = 0;
    return give(active, 1);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    return give(mode, CUstreamCaptureMode(std::exchange(thread_capture_mode(), cudaStreamCaptureMode(*mode))));
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *, CUmemAllocationGranularity_flags) {
    return give(bytes, 2 << 20);
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
    Lock lock = lock_device();
    void *start = reserve_addresses(bytes);
    device_ranges().add(start, bytes);
    return give(address, reinterpret_cast<CUdeviceptr>(start));
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
    Lock lock = lock_device();
    device_ranges().remove(reinterpret_cast<void *>(address));
    munmap(reinterpret_cast<void *>(address), bytes);
    return CUDA_SUCCESS;
}

// A handle is the size of what it holds.
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *, unsigned long long) {
    Lock lock = lock_device();
    return take_memory(bytes) ? give(handle, bytes) : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    Lock lock = lock_device();
    return_memory(handle);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) { return CUDA_SUCCESS; }
CUresult cuMemUnmap(CUdeviceptr, size_t) { return CUDA_SUCCESS; }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc *, size_t) { return CUDA_SUCCESS; }
