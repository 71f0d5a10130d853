// Launches. Only torch.cuda._sleep's kernel has a length of its own, and only one kernel computes.
#include <array>
#include <cstring>
#include <unordered_map>

#include "runtime.h"

using namespace timed;

namespace {

constexpr Time KERNEL_LENGTH = 10 * MICROSECOND;
constexpr int CYCLES_PER_NS = 2;

std::unordered_map<const void *, const char *> &kernel_names() {
    static auto *names = new std::unordered_map<const void *, const char *>;
    return *names;
}

thread_local struct {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
} configuration;

// The stages of torch.distributed.pipelining vote by multiplying int32 tensors of one element.
void compute_vote(Operation &operation, void **arguments) {
    const char *name = operation.name;
    if (!strstr(name, "vectorized_elementwise_kernel") || !strstr(name, "13BinaryFunctorIiii")) return;
    if (!strstr(name, "10MulFunctor") || *static_cast<int *>(arguments[0]) != 1) return;
    operation.run = [run = operation.run, at = *static_cast<std::array<int *, 3> *>(arguments[2])](Time start) {
        std::optional<Time> end = run(start);
        if (end) *at[0] = *at[1] * *at[2];
        return end;
    };
}

cudaError_t launch_kernel(const void *function, void **arguments, cudaStream_t stream) {
    Lock lock = lock_device();
    const char *name = kernel_names().at(function);
    bool sleeps = strstr(name, "11spin_kernelE");
    Time length = sleeps ? *static_cast<int64_t *>(arguments[0]) / CYCLES_PER_NS : KERNEL_LENGTH;
    Operation operation = kernel(name, length);
    compute_vote(operation, arguments);
    return report(launch(lock, stream_of(stream), std::move(operation)));
}

}  // namespace

extern "C" {

void **__cudaRegisterFatBinary(void *) {
    static void *handle;
    return &handle;
}

void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void **) { return 1; }

void __cudaRegisterFunction(void **, const void *function, char *, const char *name) {
    kernel_names()[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    configuration = {grid, block, shared_bytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, cudaStream_t *stream) {
    *grid = configuration.grid;
    *block = configuration.block;
    *shared_bytes = configuration.shared_bytes;
    *stream = configuration.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **handle, const void *function) {
    *handle = function;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *function, dim3, dim3, void **arguments, size_t, cudaStream_t stream) {
    return launch_kernel(function, arguments, stream);
}

}  // extern "C"

cudaError_t cudaLaunchKernel(const void *function, dim3, dim3, void **arguments, size_t, cudaStream_t stream) {
    return launch_kernel(function, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
    return launch_kernel(function, arguments, config->stream);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
    Lock lock = lock_device();
    return report(launch(lock, stream_of(stream), {Kind::OTHER, [=](Time start) -> std::optional<Time> {
        if (start > now()) return std::nullopt;
        function(data);
        return start;
    }}));
}

cudaError_t cudaFuncSetAttribute(const void *, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
    *attributes = {};
    attributes->maxThreadsPerBlock = 1024;
    attributes->numRegs = 32;
    attributes->ptxVersion = attributes->binaryVersion = 80;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *, int, size_t) {
    *blocks = 2;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *function, int threads, size_t shared_bytes, unsigned) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}
