// CUPTI's activity records for torch.profiler: kernels, their launches, and the operators that made them.
// Callbacks are accepted and never called, so CUPTI's teardown cannot be shown.
#include <cupti.h>
#include <pthread.h>

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "device.h"

using namespace timed;

namespace {

constexpr CUptiResult OK = CUPTI_SUCCESS;

// One size for all kinds makes a buffer easy to walk.
union Record {
    CUpti_ActivityKernel10 kernel;
    CUpti_ActivityAPI call;
    CUpti_ActivityExternalCorrelation operator_link;
};

CUpti_BuffersCallbackRequestFunc request_buffer;
CUpti_BuffersCallbackCompleteFunc complete_buffer;
CUpti_TimestampCallbackFunc timestamp = [] {
    return uint64_t(std::chrono::system_clock::now().time_since_epoch().count());
};
thread_local std::map<CUpti_ExternalCorrelationKind, std::vector<uint64_t>> operators;

struct Buffer {
    uint8_t *start = nullptr;
    size_t bytes = 0, limit = 0;

    void request() {
        if (!start) request_buffer(&start, &bytes, &limit);
    }
};

struct Recorder : Profiler {
    // Taken with the first record: the profiler does not flush unless it has lent one.
    Buffer buffer;
    // By the time at which each is complete.
    std::multimap<Time, Record> records;
    std::map<const Stream *, uint32_t> stream_numbers;
    uint32_t launches = 0;
    Time began;
    uint64_t began_stamp;

    Record &add(Time complete, CUpti_ActivityKind kind) {
        Record &record = records.emplace(complete, Record{})->second;
        record.call.kind = kind;
        return record;
    }

    uint32_t launched(bool graph) override {
        launches++;
        buffer.request();
        for (auto &[kind, open] : operators) {
            if (open.empty()) continue;
            auto &link = add(now(), CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION).operator_link;
            link.externalKind = kind;
            link.externalId = open.back();
            link.correlationId = launches;
        }
        auto &call = add(now(), CUPTI_ACTIVITY_KIND_RUNTIME).call;
        call.cbid = graph ? CUPTI_RUNTIME_TRACE_CBID_cudaGraphLaunch_v10000 : CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000;
        call.start = timestamp();
        call.end = timestamp();
        call.threadId = uint32_t(pthread_self());
        return call.correlationId = launches;
    }

    void ran(const Operation &operation, const Stream &stream, Time start, Time end) override {
        auto &kernel = add(end, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL).kernel;
        kernel.name = operation.name;
        kernel.start = start;
        kernel.end = end;
        kernel.correlationId = operation.correlation;
        kernel.streamId = stream_numbers.emplace(&stream, 7 + stream_numbers.size()).first->second;
        kernel.gridX = kernel.blockX = 128;
        kernel.gridY = kernel.gridZ = kernel.blockY = kernel.blockZ = 1;
    }

    // The records that are complete, on the profiler's own clock. Those of kernels that still run are kept.
    std::vector<Record> take() {
        Time until = now();
        double stamps_per_ns = double(timestamp() - began_stamp) / (until - began);
        auto stamp = [&](Time time) { return began_stamp + int64_t((time - began) * stamps_per_ns); };
        std::vector<Record> taken;
        for (auto at = records.begin(); at != records.end() && at->first <= until; at = records.erase(at)) {
            auto &kernel = taken.emplace_back(at->second).kernel;
            if (kernel.kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) continue;
            kernel.start = stamp(kernel.start);
            kernel.end = stamp(kernel.end);
        }
        return taken;
    }
} &recorder = *new Recorder;

}  // namespace

CUptiResult cuptiGetVersion(uint32_t *version) { return *version = CUPTI_API_VERSION, OK; }
CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *, CUpti_CallbackFunc, void *) { return OK; }
CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) { return OK; }
CUptiResult cuptiEnableCallback(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain, CUpti_CallbackId) { return OK; }
CUptiResult cuptiEnableDomain(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain) { return OK; }
CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute, size_t *, void *) { return OK; }
CUptiResult cuptiActivityEnableCudaEventDeviceTimestamps(uint8_t) { return OK; }
CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId, uint8_t) { return OK; }
CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId, uint8_t) { return OK; }
CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t *dropped) { return *dropped = 0, OK; }
CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) { return timestamp = clock, OK; }

CUptiResult cuptiActivityRegisterCallbacks(
    CUpti_BuffersCallbackRequestFunc request, CUpti_BuffersCallbackCompleteFunc complete) {
    request_buffer = request;
    complete_buffer = complete;
    return OK;
}

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t id) {
    operators[kind].push_back(id);
    return OK;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t *) {
    if (operators[kind].empty()) return CUPTI_ERROR_QUEUE_EMPTY;
    operators[kind].pop_back();
    return OK;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    Lock lock = lock_device();
    if (kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL || profiler) return OK;
    recorder.records.clear();
    recorder.began = now();
    recorder.began_stamp = timestamp();
    profiler = &recorder;
    return OK;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
    Lock lock = lock_device();
    if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) profiler = nullptr;
    return OK;
}

CUptiResult cuptiActivityFlushAll(uint32_t) {
    Lock lock = lock_device();
    std::vector<Record> records = recorder.take();
    Buffer buffer = std::exchange(recorder.buffer, {});
    lock.unlock();
    for (size_t sent = 0; buffer.start;) {
        size_t count = std::min(records.size() - sent, buffer.bytes / sizeof(Record));
        std::copy_n(records.begin() + sent, count, reinterpret_cast<Record *>(buffer.start));
        complete_buffer(nullptr, 0, buffer.start, buffer.bytes, count * sizeof(Record));
        buffer = {};
        if ((sent += count) < records.size()) buffer.request();
    }
    return OK;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t valid_bytes, CUpti_Activity **record) {
    uint8_t *next = *record ? reinterpret_cast<uint8_t *>(*record) + sizeof(Record) : buffer;
    if (next >= buffer + valid_bytes) return CUPTI_ERROR_MAX_LIMIT_REACHED;
    *record = reinterpret_cast<CUpti_Activity *>(next);
    return OK;
}
