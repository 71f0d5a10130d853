// Stream capture, with CUDA's rules on what may be called meanwhile. All of this needs the device's lock.
#pragma once
#include <driver_types.h>

#include <map>
#include <vector>

#include "device.h"

struct CUgraph_st {
    struct Node {
        timed::Stream *stream;
        timed::Operation operation;
    };
    timed::Stream *origin;
    std::vector<Node> nodes;
};

namespace timed {

// For each stream of a capture, how many of its kernels come before some point.
using Ancestors = std::map<Stream *, size_t>;

struct Capture {
    unsigned long long id;
    cudaStreamCaptureMode mode;
    int thread;
    CUgraph_st *graph;
    std::map<Stream *, Ancestors> streams = {};
    bool invalidated = false, ended = false;
};

// What an event, or a communicator, last recorded.
struct Recorded {
    MarkPtr mark;
    std::shared_ptr<Capture> capture;
    Ancestors ancestors;
};

cudaError_t begin_capture(Stream *stream, cudaStreamCaptureMode mode);
cudaError_t end_capture(Stream *stream, CUgraph_st **graph);
cudaStreamCaptureMode &thread_capture_mode();

// These three go to the stream's capture if it has one, and to the device if not.
cudaError_t launch(Lock &lock, Stream *stream, Operation operation);
Recorded record(Stream *stream);
cudaError_t wait(Stream *stream, const Recorded &recorded);

cudaError_t invalidate(Capture &capture, const char *call, cudaError_t error = cudaErrorStreamCaptureUnsupported);
// For a call that CUDA calls potentially unsafe: break the captures that forbid it to this thread.
cudaError_t check_unsafe(const char *call);
// For a call that waits for every stream, which no mode allows.
cudaError_t check_no_capture(const char *call);

}  // namespace timed
