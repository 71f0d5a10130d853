// What the processes of one test share: a record for each GPU, in the file $TIMED_GPU/gpus.
#pragma once
#include <atomic>
#include <cstdint>
#include <string>

namespace timed {

// Nanoseconds of CLOCK_MONOTONIC. Device times are computed on this scale, and never read from the clock.
using Time = int64_t;
constexpr Time MICROSECOND = 1000, MILLISECOND = 1000 * MICROSECOND, SECOND = 1000 * MILLISECOND;

// gpus.py writes this layout.
struct Gpu {
    std::atomic<double> compute_factor, link_factor, noise_ratio;
    std::atomic<uint64_t> total_bytes;
    std::atomic<uint32_t> stuck;
    std::atomic<uint32_t> doorbell;
};

Time now();
void sleep_until(Time time);
[[noreturn]] void die(const std::string &why);

std::string node_path(const std::string &name);
// Map a sparse file of the node's folder, which the first caller makes.
void *map_shared(const std::string &name, size_t bytes);

// A process sees one GPU, as device 0: the one that CUDA_VISIBLE_DEVICES names.
int gpu_index();
Gpu &gpu(int index = gpu_index());

void ring(Gpu &whose);
void wait_for_ring(uint32_t seen, Time timeout);

// Note in $TIMED_GPU/calls that this thread made a call that tests ask about.
void log_call(const char *effect, const char *call);

}  // namespace timed
