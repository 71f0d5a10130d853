// Allocations and copies.
#include <sys/mman.h>

#include <cstring>

#include "memory.h"
#include "runtime.h"

using namespace timed;

constexpr double HOST_BYTES_PER_NS = 25, DEVICE_BYTES_PER_NS = 1000;

static bool is_pageable(const void *address) {
    return !device_ranges().holds(address) && !pinned_ranges().holds(address);
}

static Operation transfer(size_t bytes, double bytes_per_ns, std::function<void()> move) {
    return {Kind::OTHER, [=](Time start) {
        if (bytes <= MOVED_BYTES) move();
        return start + 2 * MICROSECOND + Time(bytes / bytes_per_ns);
    }};
}

static cudaError_t release(void *start, Ranges &ranges, const char *call) {
    if (!start) return cudaSuccess;
    Lock lock = lock_device();
    TRY(check_unsafe(call));
    log_call("sync", call);
    wait_for_device(lock);
    size_t bytes = ranges.remove(start);
    if (!bytes) return report(cudaErrorInvalidValue);
    if (&ranges == &device_ranges()) return_memory(bytes);
    munmap(start, bytes);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **start, size_t bytes) {
    Lock lock = lock_device();
    TRY(check_unsafe(__func__));
    if (!take_memory(bytes)) return report(cudaErrorMemoryAllocation);
    *start = bytes ? reserve_addresses(bytes) : nullptr;
    device_ranges().add(*start, bytes);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **start, size_t bytes, unsigned) {
    Lock lock = lock_device();
    TRY(check_unsafe(__func__));
    // CUDA's guide lists it among the calls that may synchronize. Here it is counted, and does not wait.
    log_call("sync", __func__);
    *start = bytes ? reserve_addresses(bytes) : nullptr;
    pinned_ranges().add(*start, bytes);
    return cudaSuccess;
}

cudaError_t cudaFree(void *start) { return release(start, device_ranges(), __func__); }
cudaError_t cudaFreeHost(void *start) { return release(start, pinned_ranges(), __func__); }

cudaError_t cudaHostRegister(void *start, size_t bytes, unsigned) {
    Lock lock = lock_device();
    TRY(check_unsafe(__func__));
    pinned_ranges().add(start, bytes);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *start) {
    Lock lock = lock_device();
    return report(pinned_ranges().remove(start) ? cudaSuccess : cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    Lock lock = lock_device();
    *free = free_bytes();
    *total = gpu().total_bytes;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *address) {
    Lock lock = lock_device();
    *attributes = {};
    if (is_pageable(address)) return cudaSuccess;
    attributes->type = device_ranges().holds(address) ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
    attributes->devicePointer = const_cast<void *>(address);
    if (attributes->type == cudaMemoryTypeHost) attributes->hostPointer = attributes->devicePointer;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind, cudaStream_t handle) {
    Lock lock = lock_device();
    Stream *stream = stream_of(handle);
    bool on_device = device_ranges().holds(to) && device_ranges().holds(from);
    std::function<void()> move = [=] { memmove(to, from, bytes); };
    // Pageable memory is read before the call returns, and written before it returns.
    if (is_pageable(from) && bytes <= MOVED_BYTES)
        move = [to, staged = std::string(static_cast<const char *>(from), bytes)] {
            memcpy(to, staged.data(), staged.size());
        };
    if (is_pageable(to) && stream->capture) return report(invalidate(*stream->capture, __func__));
    TRY(launch(lock, stream, transfer(bytes, on_device ? DEVICE_BYTES_PER_NS : HOST_BYTES_PER_NS, move)));
    if (is_pageable(to)) {
        log_call("sync", __func__);
        wait_for(lock, mark_end(stream));
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    TRY(cudaMemcpyAsync(to, from, bytes, kind, nullptr));
    return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void *start, int value, size_t bytes, cudaStream_t stream) {
    Lock lock = lock_device();
    auto fill = [=] { memset(start, value, bytes); };
    return report(launch(lock, stream_of(stream), transfer(bytes, DEVICE_BYTES_PER_NS, fill)));
}

cudaError_t cudaMemset(void *start, int value, size_t bytes) { return cudaMemsetAsync(start, value, bytes, nullptr); }
