#include "device.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <random>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "telemetry.h"

namespace timed {
namespace {

// How far ahead of the clock operations are computed, which is also how late a new fault may begin.
constexpr Time LOOKAHEAD = 100 * MILLISECOND;
constexpr size_t QUEUE_LIMIT = 1024;

struct Device {
    std::mutex mutex;
    std::condition_variable advanced;
    Stream default_stream;
    std::set<Stream *> busy;
    Time last_end = 0;
    bool started = false;
};

// Never destroyed: torch's threads still call in while the process exits.
Device &device() {
    static Device *the = new Device;
    return *the;
}

bool advance(Stream &stream) {
    bool moved = false;
    for (; !stream.waiting.empty(); stream.waiting.pop_front(), moved = true) {
        Operation &next = stream.waiting.front();
        Time start = std::max(stream.clock, next.queued);
        if (next.kind == Kind::RECORD) {
            next.mark->time = stream.clock = start;
        } else if (next.kind == Kind::WAIT) {
            if (!next.mark->time) break;
            stream.clock = std::max(start, *next.mark->time);
        } else {
            if (start > now() + LOOKAHEAD) break;
            std::optional<Time> end = next.run(start);
            note_activity(next.kind, start, end);
            if (!end) break;
            if (profiler && next.correlation) profiler->ran(next, stream, start, *end);
            stream.running.push_back(stream.clock = *end);
            device().last_end = std::max(device().last_end, *end);
        }
    }
    return moved;
}

void advance_all() {
    auto &busy = device().busy;
    for (bool moved = true; moved;) {
        moved = false;
        for (auto at = busy.begin(); at != busy.end();) {
            moved |= advance(**at);
            at = (*at)->waiting.empty() ? busy.erase(at) : std::next(at);
        }
        if (moved) device().advanced.notify_all();
    }
}

void run_device() {
    pthread_setname_np(pthread_self(), "timed-gpu");
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    for (;;) {
        uint32_t seen = gpu().doorbell;
        Readings readings;
        {
            Lock lock(device().mutex);
            advance_all();
            readings = readings_due();
        }
        publish(readings);
        wait_for_ring(seen, LOOKAHEAD / 2);
    }
}

}  // namespace

Profiler *profiler;

Lock lock_device() {
    Lock lock(device().mutex);
    if (!std::exchange(device().started, true)) std::thread(run_device).detach();
    return lock;
}

Stream *stream_of(Stream *handle) {
    // 0, 1 and 2 are the default, legacy and per-thread streams.
    return reinterpret_cast<uintptr_t>(handle) <= 2 ? &device().default_stream : handle;
}

void submit(Stream *stream, Operation operation) {
    operation.queued = now();
    stream->waiting.push_back(std::move(operation));
    if (stream->waiting.size() > 1) return;
    advance(*stream);
    if (!stream->waiting.empty()) device().busy.insert(stream);
}

void wait_for_room(Lock &lock, Stream *stream) {
    for (auto &running = stream->running;;) {
        while (!running.empty() && running.front() <= now()) running.pop_front();
        if (running.size() + stream->waiting.size() < QUEUE_LIMIT) return;
        device().advanced.wait_for(lock, std::chrono::milliseconds(5));
    }
}

MarkPtr mark_end(Stream *stream) {
    auto mark = std::make_shared<Mark>();
    submit(stream, {Kind::RECORD, {}, mark});
    return mark;
}

void wait_for(Lock &lock, const MarkPtr &mark) {
    device().advanced.wait(lock, [&] { return mark->time.has_value(); });
    lock.unlock();
    sleep_until(*mark->time);
    lock.lock();
}

void wait_for_device(Lock &lock) {
    std::vector<MarkPtr> marks{std::make_shared<Mark>(Mark{device().last_end})};
    for (Stream *stream : std::set(device().busy)) marks.push_back(mark_end(stream));
    for (auto &mark : marks) wait_for(lock, mark);
}

Operation kernel(const char *name, Time length) {
    return {Kind::COMPUTE, [length, held = false](Time start) mutable -> std::optional<Time> {
        static std::mt19937 seeded(gpu_index());
        static std::normal_distribution<double> normal;
        if (gpu().stuck) {
            held = true;
            return std::nullopt;
        }
        double factor = gpu().compute_factor * std::max(0.0, 1 + gpu().noise_ratio * normal(seeded));
        return (held ? std::max(start, now()) : start) + Time(length * factor);
    }, nullptr, name};
}

}  // namespace timed
