#include "capture.h"

#include <unistd.h>

#include <algorithm>

namespace timed {

static auto &captures = *new std::vector<std::shared_ptr<Capture>>;

cudaStreamCaptureMode &thread_capture_mode() {
    thread_local cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
    return mode;
}

cudaError_t invalidate(Capture &capture, const char *call, cudaError_t error) {
    log_call("broke-capture", call);
    capture.invalidated = true;
    return error;
}

cudaError_t check_unsafe(const char *call) {
    cudaError_t error = cudaSuccess;
    cudaStreamCaptureMode mode = thread_capture_mode();
    for (auto &capture : captures) {
        bool forbidden = capture->thread == gettid()
            ? mode != cudaStreamCaptureModeRelaxed && capture->mode != cudaStreamCaptureModeRelaxed
            : mode == cudaStreamCaptureModeGlobal && capture->mode == cudaStreamCaptureModeGlobal;
        if (forbidden) error = invalidate(*capture, call);
    }
    return error;
}

cudaError_t check_no_capture(const char *call) {
    cudaError_t error = cudaSuccess;
    for (auto &capture : captures) error = invalidate(*capture, call);
    return error;
}

cudaError_t begin_capture(Stream *stream, cudaStreamCaptureMode mode) {
    static unsigned long long count;
    if (stream == stream_of(nullptr)) return cudaErrorStreamCaptureUnsupported;
    if (stream->capture) return cudaErrorIllegalState;
    stream->capture = std::make_shared<Capture>(Capture{++count, mode, gettid(), new CUgraph_st{stream, {}}});
    stream->capture->streams[stream] = {};
    captures.push_back(stream->capture);
    return cudaSuccess;
}

cudaError_t end_capture(Stream *stream, CUgraph_st **graph) {
    *graph = nullptr;
    std::shared_ptr<Capture> capture = stream->capture;
    if (!capture) return cudaErrorIllegalState;
    if (capture->graph->origin != stream) return cudaErrorStreamCaptureUnmatched;
    std::erase(captures, capture);
    capture->ended = true;
    cudaError_t error = cudaSuccess;
    for (auto &[member, ancestors] : capture->streams) {
        member->capture = nullptr;
        if (capture->streams[stream][member] < ancestors[member]) error = cudaErrorStreamCaptureUnjoined;
    }
    if (capture->invalidated) error = cudaErrorStreamCaptureInvalidated;
    if (error) delete capture->graph;
    else *graph = capture->graph;
    return error;
}

cudaError_t launch(Lock &lock, Stream *stream, Operation operation) {
    if (Capture *capture = stream->capture.get()) {
        if (capture->invalidated) return cudaErrorStreamCaptureInvalidated;
        capture->streams[stream][stream]++;
        capture->graph->nodes.push_back({stream, std::move(operation)});
    } else {
        wait_for_room(lock, stream);
        if (profiler && operation.name) operation.correlation = profiler->launched(false);
        submit(stream, std::move(operation));
    }
    return cudaSuccess;
}

Recorded record(Stream *stream) {
    if (!stream->capture) return {mark_end(stream), nullptr, {}};
    auto mark = std::make_shared<Mark>();
    stream->capture->graph->nodes.push_back({stream, {Kind::RECORD, {}, mark}});
    return {mark, stream->capture, stream->capture->streams[stream]};
}

cudaError_t wait(Stream *stream, const Recorded &recorded) {
    const char *call = "cudaStreamWaitEvent";
    Capture *capture = recorded.capture.get();
    if (!recorded.mark || (capture && capture->ended)) return cudaSuccess;
    if (!capture) {
        if (stream->capture) return invalidate(*stream->capture, call, cudaErrorStreamCaptureIsolation);
        submit(stream, {Kind::WAIT, {}, recorded.mark});
        return cudaSuccess;
    }
    if (stream == stream_of(nullptr)) return invalidate(*capture, call, cudaErrorStreamCaptureImplicit);
    if (stream->capture && stream->capture != recorded.capture)
        return invalidate(*capture, call, cudaErrorStreamCaptureMerge);
    stream->capture = recorded.capture;
    Ancestors &known = capture->streams[stream];
    for (auto [other, count] : recorded.ancestors) known[other] = std::max(known[other], count);
    capture->graph->nodes.push_back({stream, {Kind::WAIT, {}, recorded.mark}});
    return cudaSuccess;
}

}  // namespace timed
