#include "node.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <ctime>

namespace timed {

constexpr int MAX_GPUS = 64;

Time now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

void sleep_until(Time time) {
    timespec until{time / SECOND, time % SECOND};
    while (time > now() && clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, nullptr) == EINTR) {}
}

void die(const std::string &why) {
    fprintf(stderr, "Timed GPU: %s\n", why.c_str());
    abort();
}

std::string node_path(const std::string &name) {
    const char *folder = getenv("TIMED_GPU");
    if (!folder) die("TIMED_GPU is not set. Start the process with TimedGpus.environment().");
    return folder + ("/" + name);
}

void *map_shared(const std::string &name, size_t bytes) {
    int file = open(node_path(name).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, bytes)) die("cannot make " + node_path(name));
    void *mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) die("cannot map " + node_path(name));
    close(file);
    return mapped;
}

int gpu_index() {
    static const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    static int index = visible ? atoi(visible) : 0;
    return index;
}

Gpu &gpu(int index) {
    static Gpu *all = static_cast<Gpu *>(map_shared("gpus", MAX_GPUS * sizeof(Gpu)));
    return all[index];
}

void ring(Gpu &whose) {
    whose.doorbell++;
    syscall(SYS_futex, &whose.doorbell, FUTEX_WAKE, INT_MAX);
}

void wait_for_ring(uint32_t seen, Time timeout) {
    timespec span{timeout / SECOND, timeout % SECOND};
    syscall(SYS_futex, &gpu().doorbell, FUTEX_WAIT, seen, &span);
}

void log_call(const char *effect, const char *call) {
    static int file = open(node_path("calls").c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
    char thread[16] = "";
    prctl(PR_GET_NAME, thread);
    dprintf(file, "%d %s %s %d %d %s\n", gpu_index(), effect, call, getpid(), gettid(), thread);
}

}  // namespace timed
