// NCCL's operations and groups.
#include <utility>

#include "communicator.h"

using namespace timed;

struct ncclKernelPlan {
    ncclComm *comm;
    std::vector<Call> calls;
};

static thread_local int group_depth;
static thread_local std::vector<Call> grouped;

// NCCL counts launches in a function of this name, and the agent finds the counters by reading its code.
__attribute__((noipa, visibility("hidden"))) void ncclProfilerStartTaskEvents(ncclKernelPlan *plan) {
    for (const Call &call : plan->calls)
        if (int(call.function) < COUNTED_FUNCTIONS)
            __atomic_fetch_add(&plan->comm->launched[int(call.function)], 1, __ATOMIC_RELAXED);
}

static ncclResult_t launch_group() {
    std::vector<ncclKernelPlan> plans;
    for (const Call &call : std::exchange(grouped, {})) {
        auto plan = plans.begin();
        while (plan != plans.end() && plan->comm != call.comm) ++plan;
        if (plan == plans.end()) plans.push_back({call.comm, {call}});
        else plan->calls.push_back(call);
    }
    Lock lock = lock_device();
    for (ncclKernelPlan &plan : plans) {
        ncclComm &comm = *plan.comm;
        Stream *stream = stream_of(plan.calls[0].stream);
        if (comm.aborted) return ncclInvalidUsage;
        // Neither captured operations nor those of a single rank are counted.
        if (!stream->capture && comm.size > 1) ncclProfilerStartTaskEvents(&plan);
        if (comm.last.capture == stream->capture) wait(stream, comm.last);
        if (launch(lock, stream, communication(plan.calls))) return ncclUnhandledCudaError;
        comm.last = record(stream);
    }
    return ncclSuccess;
}

static ncclResult_t enqueue(Call call) {
    if (call.peer < 0 || call.peer >= call.comm->size) return ncclInvalidArgument;
    // As in NCCL, an empty collective is dropped, and an empty send is not.
    if (call.count || call.function >= Function::SEND) grouped.push_back(call);
    return group_depth ? ncclSuccess : launch_group();
}

ncclResult_t ncclGroupStart() {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    if (!group_depth) return ncclInvalidUsage;
    return --group_depth ? ncclSuccess : launch_group();
}

using Type = ncclDataType_t;

ncclResult_t ncclAllReduce(
    const void *input, void *output, size_t count, Type type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return enqueue({Function::ALL_REDUCE, input, output, count, type, op, 0, comm, stream});
}

ncclResult_t ncclReduceScatter(
    const void *input, void *output, size_t count, Type type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return enqueue({Function::REDUCE_SCATTER, input, output, count, type, op, 0, comm, stream});
}

ncclResult_t ncclReduce(
    const void *input, void *output, size_t count, Type type, ncclRedOp_t op, int root, ncclComm_t comm,
    cudaStream_t stream) {
    return enqueue({Function::REDUCE, input, output, count, type, op, root, comm, stream});
}

ncclResult_t ncclAllGather(
    const void *input, void *output, size_t count, Type type, ncclComm_t comm, cudaStream_t stream) {
    return enqueue({Function::ALL_GATHER, input, output, count, type, ncclSum, 0, comm, stream});
}

ncclResult_t ncclAlltoAll(
    const void *input, void *output, size_t count, Type type, ncclComm_t comm, cudaStream_t stream) {
    return enqueue({Function::ALL_TO_ALL, input, output, count, type, ncclSum, 0, comm, stream});
}

ncclResult_t ncclBroadcast(
    const void *input, void *output, size_t count, Type type, int root, ncclComm_t comm, cudaStream_t stream) {
    const void *sent = root == comm->rank ? input : nullptr;
    return enqueue({Function::BROADCAST, sent, output, count, type, ncclSum, root, comm, stream});
}

ncclResult_t ncclBcast(void *buffer, size_t count, Type type, int root, ncclComm_t comm, cudaStream_t stream) {
    return enqueue({Function::BROADCAST, buffer, buffer, count, type, ncclSum, root, comm, stream});
}

ncclResult_t ncclSend(const void *input, size_t count, Type type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return enqueue({Function::SEND, input, nullptr, count, type, ncclSum, peer, comm, stream});
}

ncclResult_t ncclRecv(void *output, size_t count, Type type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return enqueue({Function::RECEIVE, nullptr, output, count, type, ncclSum, peer, comm, stream});
}
