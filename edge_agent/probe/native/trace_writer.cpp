// Stops PyTorch's profiler, writes its trace and frees it. PyTorch's own bindings hold the GIL for all three.
// ctypes releases the GIL, but a C++ exception that reached ctypes would abort the job.

// Stands for std::unique_ptr<ProfilerResult>. The destructor makes the ABI return it through memory too.
struct Result {
    void *pointer;
    ~Result() {}
};

// libstdc++'s std::string.
struct Text {
    const char *data;
    unsigned long length, capacity, padding;
};

// Returns 0, or the number of the step that threw.
extern "C" __attribute__((visibility("default"))) int write_trace(
    Result (*disable)(), void (*save)(void *, const Text &), void (*destroy)(void *), const char *path,
    unsigned long length) {
    void *result = nullptr;
    int failed = 0;
    try {
        result = disable().pointer;
        if (result) save(result, Text{path, length, length, 0});
    } catch (...) {
        failed = result ? 2 : 1;
    }
    if (!result) return 1;
    destroy(result);
    operator delete(result);
    return failed;
}
