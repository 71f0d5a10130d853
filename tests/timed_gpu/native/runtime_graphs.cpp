// Graphs: a replay submits the captured operations again, with new marks and on streams of its own.
#include "runtime.h"

using namespace timed;

struct CUgraphExec_st {
    CUgraph_st graph;
    std::map<Stream *, Stream> branches = {};
};

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    std::swap(*mode, thread_capture_mode());
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    Lock lock = lock_device();
    return report(begin_capture(stream_of(stream), mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    Lock lock = lock_device();
    return report(end_capture(stream_of(stream), graph));
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *id, cudaGraph_t *graph,
    const cudaGraphNode_t **dependencies, const cudaGraphEdgeData **edges, size_t *count) {
    Lock lock = lock_device();
    Capture *capture = stream_of(stream)->capture.get();
    *status = cudaStreamCaptureStatusNone;
    if (!capture) return cudaSuccess;
    *status = capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (id) *id = capture->id;
    if (graph) *graph = capture->graph;
    if (dependencies) *dependencies = nullptr;
    if (edges) *edges = nullptr;
    if (count) *count = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    if (nodes) die("the nodes of a graph cannot be listed");
    *count = graph->nodes.size();
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
    *executable = new CUgraphExec_st{*graph};
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

// A replay may still be running on its branches, so they are kept.
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    executable->graph.nodes = {};
    return cudaSuccess;
}

// torch 2.16 ties its captured works to their graph. Here they are never released.
cudaError_t cudaUserObjectCreate(cudaUserObject_t *object, void *, cudaHostFn_t, unsigned, unsigned) {
    *object = nullptr;
    return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
    Lock lock = lock_device();
    Stream *stream = stream_of(handle);
    if (stream->capture) return report(invalidate(*stream->capture, __func__));
    wait_for_room(lock, stream);
    uint32_t correlation = profiler ? profiler->launched(true) : 0;
    std::map<MarkPtr, MarkPtr> fresh;
    for (auto [captured_on, operation] : executable->graph.nodes) {
        if (operation.name) operation.correlation = correlation;
        if (operation.kind == Kind::RECORD) fresh[operation.mark] = std::make_shared<Mark>();
        if (operation.mark) operation.mark = fresh.at(operation.mark);
        submit(captured_on == executable->graph.origin ? stream : &executable->branches[captured_on], operation);
    }
    return cudaSuccess;
}
