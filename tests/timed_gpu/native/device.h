// Streams in virtual time. An operation is given its start and returns its end, a little ahead of the
// clock; callers see it as done when the clock gets there. So a late thread changes no device time.
#pragma once
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "node.h"

struct CUstream_st;

namespace timed {

using Stream = CUstream_st;
using Lock = std::unique_lock<std::mutex>;
struct Capture;

// A point in a stream. Each record of an event makes a new one.
struct Mark {
    std::optional<Time> time;
    bool reached() const { return time && *time <= now(); }
};
using MarkPtr = std::shared_ptr<Mark>;

enum class Kind { COMPUTE, COMMUNICATION, OTHER, RECORD, WAIT };

struct Operation {
    Kind kind;
    // Returns nothing while it is blocked, and is then called again. A graph runs a fresh copy each time.
    std::function<std::optional<Time>(Time start)> run = {};
    MarkPtr mark = {};
    // A kernel's symbol.
    const char *name = nullptr;
    Time queued = 0;
    // The profiler's number for the call that launched it.
    uint32_t correlation = 0;
};

// Told of each kernel while a profiler is on.
struct Profiler {
    virtual uint32_t launched(bool graph) = 0;
    virtual void ran(const Operation &kernel, const Stream &stream, Time start, Time end) = 0;
};
extern Profiler *profiler;

// One lock guards the whole device. Every function below needs it held.
Lock lock_device();

Stream *stream_of(Stream *handle);
void submit(Stream *stream, Operation operation);
// Block while the launch queue is full, as the driver does.
void wait_for_room(Lock &lock, Stream *stream);
MarkPtr mark_end(Stream *stream);
void wait_for(Lock &lock, const MarkPtr &mark);
void wait_for_device(Lock &lock);

// A kernel of that length on a healthy GPU. Faults and noise apply when it runs.
Operation kernel(const char *name, Time length);

}  // namespace timed

struct CUstream_st {
    int priority = 0;
    std::deque<timed::Operation> waiting;
    // The ends of the kernels that have been computed, and that the clock has not passed.
    std::deque<timed::Time> running;
    timed::Time clock = 0;
    std::shared_ptr<timed::Capture> capture;
};
