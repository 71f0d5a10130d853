// A communicator. Its ranks meet in a shared file: each posts when its stream arrived, and its message if small.
#pragma once
#include <nccl.h>

#include <vector>

#include "capture.h"
#include "memory.h"

namespace timed {

// In NCCL's own order, which is that of its counters.
enum class Function { BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, ALL_TO_ALL, SEND, RECEIVE };
constexpr int COUNTED_FUNCTIONS = 5;

struct Call {
    Function function;
    const void *input;
    void *output;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t reduction;
    // The peer, or the root.
    int peer;
    ncclComm *comm;
    cudaStream_t stream;
};

struct Post {
    // The operation's number plus one, written last.
    std::atomic<uint64_t> posted;
    Time arrival;
    double link_factor;
    size_t bytes;
    Function function;
    alignas(8) char message[MOVED_BYTES];
};

// The calls of one group on one communicator, as one kernel.
Operation communication(std::vector<Call> calls);

size_t size_of(ncclDataType_t type);
// Write a collective's result, given the message of each rank.
void deliver(const Call &call, const std::vector<const char *> &messages);

}  // namespace timed

struct ncclComm {
    // These four lie as in NCCL, where the agent's uprobes read them.
    uint64_t magic = 0, hash;
    int rank, size;
    uint64_t launched[timed::COUNTED_FUNCTIONS] = {};

    struct Member {
        std::atomic<int> gpu_plus_one;
    } *members = nullptr;
    timed::Post *posts = nullptr;
    // For each channel: collectives, then sends to each peer, then receives from each.
    std::vector<uint64_t> next_number = {};
    uint64_t splits = 0;
    bool aborted = false;
    // NCCL runs a communicator's kernels in the order of their launch, whatever their streams.
    timed::Recorded last = {};

    // Blocks until every rank has joined.
    static ncclComm *join(uint64_t hash, int rank, int size);
    timed::Post &post(int owner, int channel, uint64_t number);
};
