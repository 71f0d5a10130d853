#include "communicator.h"

#include <algorithm>
#include <cstring>

using namespace timed;

// How many calls on one channel a group may hold. A rank can be one group ahead, so twice as many are kept.
constexpr size_t GROUP_LIMIT = 64, KEPT_POSTS = 2 * GROUP_LIMIT;
constexpr Time LATENCY = 20 * MICROSECOND;
constexpr double LINK_BYTES_PER_NS = 100;
constexpr const char *KERNEL_NAMES[] = {
    "ncclDevKernel_Broadcast_RING_LL",
    "ncclDevKernel_Reduce_Sum_f32_RING_LL",
    "ncclDevKernel_AllGather_RING_LL",
    "ncclDevKernel_ReduceScatter_Sum_f32_RING_LL",
    "ncclDevKernel_AllReduce_Sum_f32_RING_LL",
    "ncclDevKernel_SendRecv",
};

ncclComm *ncclComm::join(uint64_t hash, int rank, int size) {
    auto *comm = new ncclComm{.hash = hash, .rank = rank, .size = size};
    std::string name = "comm-" + std::to_string(hash);
    size_t channels = 1 + 2 * size;
    comm->next_number.resize(channels);
    comm->members = static_cast<Member *>(map_shared(name, size * sizeof(Member)));
    comm->posts = static_cast<Post *>(map_shared(name + "-posts", size * channels * KEPT_POSTS * sizeof(Post)));
    comm->members[rank].gpu_plus_one = gpu_index() + 1;
    for (int other = 0; other < size; other++)
        while (!comm->members[other].gpu_plus_one) sleep_until(now() + 10 * MILLISECOND);
    return comm;
}

Post &ncclComm::post(int owner, int channel, uint64_t number) {
    return posts[(owner * next_number.size() + channel) * KEPT_POSTS + number % KEPT_POSTS];
}

namespace {

bool is_collective(const Call &call) { return call.function < Function::SEND; }

int channel_of(Function function, int peer, int size) {
    return function == Function::SEND ? 1 + peer : function == Function::RECEIVE ? 1 + size + peer : 0;
}

int channel_of(const Call &call) { return channel_of(call.function, call.peer, call.comm->size); }

size_t input_bytes(const Call &call) {
    bool one_for_each = call.function == Function::REDUCE_SCATTER || call.function == Function::ALL_TO_ALL;
    return call.count * size_of(call.type) * (one_for_each ? call.comm->size : 1);
}

// What a ring carries over each link.
double wire_bytes(const Call &call) {
    double bytes = call.count * size_of(call.type), ranks = call.comm->size;
    switch (call.function) {
    case Function::ALL_REDUCE: return bytes * 2 * (ranks - 1) / ranks;
    case Function::ALL_GATHER:
    case Function::REDUCE_SCATTER:
    case Function::ALL_TO_ALL: return bytes * (ranks - 1);
    default: return bytes;
    }
}

class Kernel {
    std::vector<Call> calls;
    std::vector<uint64_t> numbers;

    void arrive(Time start) {
        ncclComm &comm = *calls[0].comm;
        for (const Call &call : calls) {
            numbers.push_back(comm.next_number[channel_of(call)]++);
            Post &post = comm.post(comm.rank, channel_of(call), numbers.back());
            post.arrival = start;
            post.link_factor = gpu().link_factor;
            post.bytes = input_bytes(call);
            post.function = call.function;
            if (call.input && post.bytes <= MOVED_BYTES) memcpy(post.message, call.input, post.bytes);
            post.posted = numbers.back() + 1;
        }
        for (int other = 0; other < comm.size; other++) ring(gpu(comm.members[other].gpu_plus_one - 1));
    }

    // The posts that a call waits for, by rank.
    std::vector<const Post *> parties(size_t index) const {
        const Call &call = calls[index];
        ncclComm &comm = *call.comm;
        std::vector<const Post *> posts;
        if (is_collective(call)) {
            for (int rank = 0; rank < comm.size; rank++) posts.push_back(&comm.post(rank, 0, numbers[index]));
            return posts;
        }
        Function opposite = call.function == Function::SEND ? Function::RECEIVE : Function::SEND;
        return {
            &comm.post(call.peer, channel_of(opposite, comm.rank, comm.size), numbers[index]),
            &comm.post(comm.rank, channel_of(call), numbers[index]),
        };
    }

    // Calls that do not match hang, as they mostly do in NCCL.
    bool all_arrived() const {
        for (size_t index = 0; index < calls.size(); index++)
            for (const Post *post : parties(index)) {
                const Call &call = calls[index];
                if (post->posted != numbers[index] + 1 || post->bytes != input_bytes(call)) return false;
                if (is_collective(call) && post->function != call.function) return false;
            }
        return true;
    }

public:
    explicit Kernel(std::vector<Call> calls) : calls(std::move(calls)) {}

    std::optional<Time> operator()(Time start) {
        if (calls[0].comm->aborted) return std::max(start, now());
        if (numbers.empty()) arrive(start);
        if (!all_arrived()) return std::nullopt;
        // Channels run side by side, and the calls on each in turn.
        std::map<int, Time> ends;
        Time last = start;
        for (size_t index = 0; index < calls.size(); index++) {
            const Call &call = calls[index];
            Time &end = ends[channel_of(call)];
            double slowest = 0;
            std::vector<const char *> messages;
            for (const Post *post : parties(index)) {
                end = std::max(end, post->arrival);
                slowest = std::max(slowest, post->link_factor);
                messages.push_back(post->message);
            }
            end += Time(slowest * (LATENCY + wire_bytes(call) / LINK_BYTES_PER_NS));
            last = std::max(last, end);
            if (input_bytes(call) <= MOVED_BYTES) deliver(call, messages);
        }
        return last;
    }
};

}  // namespace

Operation timed::communication(std::vector<Call> calls) {
    std::map<int, size_t> counts;
    for (const Call &call : calls)
        if (++counts[channel_of(call)] > GROUP_LIMIT) die("too many calls in one NCCL group");
    const char *name = KERNEL_NAMES[int(std::min(calls[0].function, Function::ALL_TO_ALL))];
    return {Kind::COMMUNICATION, Kernel(std::move(calls)), nullptr, name};
}
