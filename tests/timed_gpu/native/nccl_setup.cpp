// Making, splitting and ending communicators.
#include <sys/mman.h>
#include <sys/random.h>

#include <algorithm>
#include <cstring>

#include "communicator.h"

using namespace timed;

template <typename T, typename V> static ncclResult_t give(T *out, V value) {
    *out = value;
    return ncclSuccess;
}

static uint64_t mix(uint64_t hash, uint64_t value) {
    return std::hash<std::string>()(std::to_string(hash) + " " + std::to_string(value));
}

ncclResult_t ncclGetVersion(int *version) { return give(version, NCCL_VERSION_CODE); }
const char *ncclGetErrorString(ncclResult_t) { return "error in the timed GPU's NCCL"; }
const char *ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) { return give(error, ncclSuccess); }
ncclResult_t ncclCommCount(const ncclComm_t comm, int *count) { return give(count, comm->size); }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { return give(rank, comm->rank); }
ncclResult_t ncclCommRegister(const ncclComm_t, void *buffer, size_t, void **handle) { return give(handle, buffer); }
ncclResult_t ncclCommDeregister(const ncclComm_t, void *) { return ncclSuccess; }
ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *, ncclDataType_t, ncclScalarResidence_t, ncclComm_t) {
    return give(op, ncclSum);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    return getrandom(id, sizeof *id, 0) == sizeof *id ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    uint64_t hash;
    memcpy(&hash, &id, sizeof hash);
    return give(comm, ncclComm::join(hash, rank, size));
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *) {
    return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *child, ncclConfig_t *) {
    struct Wish {
        int color, key;
        std::atomic<bool> made;
    };
    uint64_t split = mix(parent->hash, parent->splits++);
    size_t bytes = parent->size * sizeof(Wish);
    auto *wishes = static_cast<Wish *>(map_shared("split-" + std::to_string(split), bytes));
    wishes[parent->rank].color = color;
    wishes[parent->rank].key = key;
    wishes[parent->rank].made = true;
    int rank = 0, size = 0;
    for (int other = 0; other < parent->size; other++) {
        while (!wishes[other].made) sleep_until(now() + 10 * MILLISECOND);
        if (wishes[other].color != color) continue;
        size++;
        rank += std::pair(wishes[other].key, other) < std::pair(key, parent->rank);
    }
    munmap(wishes, bytes);
    return give(child, color == NCCL_SPLIT_NOCOLOR ? nullptr : ncclComm::join(mix(split, color), rank, size));
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    Lock lock = lock_device();
    if (MarkPtr mark = comm->last.mark; mark && !comm->last.capture) wait_for(lock, mark);
    return ncclSuccess;
}

// A graph may still point to the communicator, so it is never freed.
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommFinalize(comm); }

// This rank's kernels end. Those of its peers go on waiting, as they do over NVLink.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
    // The agent checks where the hash lies by this load, which NCCL makes for NVTX.
    (void)*static_cast<volatile uint64_t *>(&comm->hash);
    Lock lock = lock_device();
    comm->aborted = true;
    ring(gpu());
    return ncclSuccess;
}
