// The results of small collectives. torch checks shapes and sends objects through them.
#include <algorithm>
#include <cstring>

#include "communicator.h"

namespace timed {

using Messages = std::vector<const char *>;

size_t size_of(ncclDataType_t type) {
    constexpr size_t sizes[ncclNumTypes] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return sizes[type];
}

template <typename T> static void reduce_as(const Call &call, const Messages &messages, size_t first) {
    for (size_t at = 0; at < call.count; at++) {
        T result = reinterpret_cast<const T *>(messages[0])[first + at];
        for (size_t rank = 1; rank < messages.size(); rank++) {
            T value = reinterpret_cast<const T *>(messages[rank])[first + at];
            if (call.reduction == ncclMax) result = std::max(result, value);
            else if (call.reduction == ncclMin) result = std::min(result, value);
            else if (call.reduction == ncclProd) result *= value;
            else result += value;
        }
        static_cast<T *>(call.output)[at] = call.reduction == ncclAvg ? result / T(messages.size()) : result;
    }
}

static void reduce(const Call &call, const Messages &messages, size_t first) {
    switch (call.type) {
    case ncclUint8: return reduce_as<uint8_t>(call, messages, first);
    case ncclInt32: return reduce_as<int32_t>(call, messages, first);
    case ncclInt64: return reduce_as<int64_t>(call, messages, first);
    case ncclFloat32: return reduce_as<float>(call, messages, first);
    case ncclFloat64: return reduce_as<double>(call, messages, first);
    default: return;
    }
}

void deliver(const Call &call, const Messages &messages) {
    size_t bytes = call.count * size_of(call.type);
    int rank = call.comm->rank;
    auto *output = static_cast<char *>(call.output);
    switch (call.function) {
    case Function::SEND: break;
    case Function::RECEIVE: memcpy(output, messages[0], bytes); break;
    case Function::BROADCAST: memcpy(output, messages[call.peer], bytes); break;
    case Function::ALL_REDUCE: reduce(call, messages, 0); break;
    case Function::REDUCE_SCATTER: reduce(call, messages, rank * call.count); break;
    case Function::REDUCE:
        if (rank == call.peer) reduce(call, messages, 0);
        break;
    case Function::ALL_GATHER:
    case Function::ALL_TO_ALL:
        for (size_t from = 0; from < messages.size(); from++)
            memcpy(output + from * bytes, messages[from] + (call.function == Function::ALL_TO_ALL) * rank * bytes, bytes);
    }
}

}  // namespace timed
