// Streams and events.
#include "runtime.h"

using namespace timed;

struct CUevent_st {
    bool timed;
    Recorded last = {};
};

static cudaError_t check_readable(cudaEvent_t event, const char *call) {
    if (event->last.capture) return invalidate(*event->last.capture, call, cudaErrorCapturedEvent);
    return check_unsafe(call);
}

static cudaError_t check_readable(Stream *stream, const char *call) {
    return stream->capture ? invalidate(*stream->capture, call) : check_unsafe(call);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int priority) {
    *stream = new Stream;
    (*stream)->priority = priority;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, 0); }

// Its work goes on, so it is kept.
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    *priority = stream_of(stream)->priority;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
    Lock lock = lock_device();
    Stream *stream = stream_of(handle);
    TRY(check_readable(stream, __func__));
    return stream->waiting.empty() && stream->clock <= now() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    Lock lock = lock_device();
    TRY(check_readable(stream_of(stream), __func__));
    log_call("sync", __func__);
    wait_for(lock, mark_end(stream_of(stream)));
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    Lock lock = lock_device();
    TRY(check_no_capture(__func__));
    log_call("sync", __func__);
    wait_for_device(lock);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    Lock lock = lock_device();
    return report(wait(stream_of(stream), event->last));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = new CUevent_st{!(flags & cudaEventDisableTiming)};
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    Lock lock = lock_device();
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    Lock lock = lock_device();
    event->last = record(stream_of(stream));
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    if (flags) die("external events in graphs are not implemented");
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    Lock lock = lock_device();
    TRY(check_readable(event, __func__));
    return !event->last.mark || event->last.mark->reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    Lock lock = lock_device();
    TRY(check_readable(event, __func__));
    log_call("sync", __func__);
    if (MarkPtr mark = event->last.mark) wait_for(lock, mark);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    Lock lock = lock_device();
    for (cudaEvent_t event : {start, end}) {
        TRY(check_readable(event, __func__));
        if (!event->timed || !event->last.mark) return report(cudaErrorInvalidResourceHandle);
        if (!event->last.mark->reached()) return report(cudaErrorNotReady);
    }
    *milliseconds = double(*end->last.mark->time - *start->last.mark->time) / MILLISECOND;
    return cudaSuccess;
}
