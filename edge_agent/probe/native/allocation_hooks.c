// Samples a Python process's allocations, and tracks how much memory each stack still holds.
//
// One build serves every release of CPython, so this file includes no CPython headers: allocations.py passes
// in the offsets of a frame's fields. The GIL guards all state. No hook allocates memory. The library is
// never unloaded, so a hook stays safe to call if another tool has wrapped or saved it.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

// Every block of this size or more is sampled. Smaller blocks get one sample per this many bytes.
#define SAMPLING_BYTES 16384
// A sample takes up to 0.4 µs. The sampling size doubles if samples would take over a tenth of the time.
#define PERIOD_NS 10000000
#define MAX_SAMPLES_PER_PERIOD 2500
#define MAX_FRAMES 128
// The tables take 20 MB when they are full. Entry 0 stands for none.
#define MAX_BLOCKS (1 << 17)
#define MAX_NODES (1 << 18)
#define BUCKET_BITS 16
#define MAX_TENSORS_AT_ONCE 20000

// Python's PyMemAllocatorEx, and NumPy's PyDataMemAllocator, whose `free` is also given the size.
typedef struct {
    void *context;
    void *(*malloc)(void *, size_t);
    void *(*calloc)(void *, size_t, size_t);
    void *(*realloc)(void *, void *, size_t);
    void (*free)(void *, void *, size_t);
} Allocator;
typedef void *(*TypeAlloc)(void *, intptr_t);

enum { MEM = 1, OBJECT = 2, NUMPY = 3 };
// Offsets that all releases share.
enum { OBJECT_TYPE = 8, THREAD_INTERPRETER = 16, TYPE_ALLOC = 304 };

extern char PyCode_Type[];
void PyMem_GetAllocator(int, Allocator *), PyMem_SetAllocator(int, Allocator *);
void *PyMem_Malloc(size_t), PyMem_Free(void *), *PyObject_Malloc(size_t), PyObject_Free(void *);
void *PyGILState_GetThisThreadState(void), *PyInterpreterState_Main(void);
int PyGILState_Check(void), PyList_SetItem(void *, intptr_t, void *);
void Py_IncRef(void *), Py_DecRef(void *), *PyList_New(intptr_t);
// struct timespec, and CLOCK_MONOTONIC.
typedef struct {
    int64_t s, ns;
} Time;
enum { MONOTONIC = 1 };
int clock_gettime(int, Time *);
void qsort(void *, size_t, size_t, int (*)(const void *, const void *));

// Offsets of fields. `cframe` is 0 where a thread points straight to its frame.
typedef struct {
    uint64_t cframe, frame, previous, code, instruction, instruction_mask;
} Layout;

// A frame in the tree of all stacks, with the memory held by the stack that ends in this frame.
typedef struct {
    void *code;
    uint64_t instruction, hash;
    int64_t bytes, blocks;
    uint32_t caller, next;
} Node;

typedef enum { UNUSED, MEMORY, NEW_TENSOR, MEASURED_TENSOR, STORAGE } Kind;

typedef struct {
    uintptr_t address;
    union {
        uint64_t bytes;
        // For a new tensor: its place in the order of creation.
        uint64_t serial;
        // For a measured tensor.
        uintptr_t storage;
    };
    // How many blocks the sample stands for. For a storage, how many tensors are on it.
    uint32_t count;
    uint32_t node, next;
    Kind kind;
} Block;

EXPORT const uint32_t max_nodes = MAX_NODES, max_blocks = MAX_BLOCKS;
EXPORT Node nodes[MAX_NODES];
EXPORT bool is_full;
// The coarsest sampling since the start.
EXPORT uint64_t max_sampling_bytes;

static Block blocks[MAX_BLOCKS];
static uint32_t block_buckets[1 << BUCKET_BITS], node_buckets[1 << BUCKET_BITS];
static uint32_t node_count = 1, block_count = 1, unused_block;
static Allocator inner[NUMPY + 1], *numpy_allocator;
// Never cleared: a subtype that was made while the hook was in has inherited it.
static TypeAlloc inner_tensor_alloc;
static bool has_tensor_hook;
static char *tensor_type;
static size_t tensor_preheader;
static Layout layout;
static uint32_t max_frames;
static bool is_on, saw_free;
static int64_t bytes_to_next_sample, period;
static uint64_t sampling_bytes, samples_in_period;
static uint64_t random_state = 1, tensors_made;

static inline uint64_t mix(uint64_t value) { return (value ^ value >> 29) * 0x9E3779B97F4A7C15; }

// Neighbouring blocks get neighbouring buckets, so most frees avoid a cache miss.
static inline uint32_t bucket_of(uint64_t key) {
    return ((key >> 6) + (key >> 14) * 40503) & ((1 << BUCKET_BITS) - 1);
}

static inline void *field(void *base, uint64_t offset) { return *(void **)((char *)base + offset); }

// Stacks

typedef struct {
    void *code;
    uint64_t instruction, hash;
} Frame;

// Returns the node of the stack that starts at `frames`, innermost first, or 0 if there is no room for it.
static uint32_t intern(const Frame *frames, uint32_t depth) {
    if (!depth) return 0;
    uint32_t *bucket = &node_buckets[bucket_of(frames->hash)];
    for (uint32_t each = *bucket; each; each = nodes[each].next)
        if (nodes[each].hash == frames->hash) return each;
    uint32_t caller = intern(frames + 1, depth - 1);
    if (node_count == MAX_NODES) {
        is_full = true;
        return 0;
    }
    Py_IncRef(frames->code);
    nodes[node_count] = (Node){frames->code, frames->instruction, frames->hash, 0, 0, caller, *bucket};
    return *bucket = node_count++;
}

// Returns false on a thread of another interpreter, which may not hold the same GIL.
static bool find_stack(uint32_t *node) {
    void *thread = PyGILState_GetThisThreadState();
    if (!thread || field(thread, THREAD_INTERPRETER) != PyInterpreterState_Main()) return false;
    void *owner = layout.cframe ? field(thread, layout.cframe) : thread;
    void *frame = owner ? field(owner, layout.frame) : NULL;
    Frame frames[MAX_FRAMES];
    uint32_t depth = 0;
    for (; frame && depth < max_frames; frame = field(frame, layout.previous)) {
        // Since 3.14 the pointer's low bits are flags. The interpreter's own frames may have no code.
        void *code = (void *)((uintptr_t)field(frame, layout.code) & ~(uintptr_t)3);
        if (code && field(code, OBJECT_TYPE) == PyCode_Type) {
            uint64_t instruction = (uintptr_t)field(frame, layout.instruction) & layout.instruction_mask;
            frames[depth++] = (Frame){code, instruction, 0};
        }
    }
    uint64_t hash = 0;
    for (uint32_t each = depth; each--;)
        frames[each].hash = hash = mix(hash + mix((uintptr_t)frames[each].code) + frames[each].instruction);
    *node = intern(frames, depth);
    return true;
}

// Blocks

static Block *find(uintptr_t address) {
    for (uint32_t each = block_buckets[bucket_of(address)]; each; each = blocks[each].next)
        if (blocks[each].address == address) return &blocks[each];
    return NULL;
}

static void charge(const Block *block, int sign) {
    if (block->kind != MEMORY && block->kind != STORAGE) return;
    nodes[block->node].bytes += sign * (int64_t)block->bytes;
    nodes[block->node].blocks += sign * (block->kind == MEMORY ? (int64_t)block->count : 1);
}

static void forget(uintptr_t address) {
    uint32_t *link = &block_buckets[bucket_of(address)];
    while (*link && blocks[*link].address != address) link = &blocks[*link].next;
    if (!*link) return;
    uint32_t index = *link;
    Block gone = blocks[index];
    *link = gone.next;
    blocks[index] = (Block){.next = unused_block};
    unused_block = index;
    charge(&gone, -1);
    Block *storage = gone.kind == MEASURED_TENSOR && gone.storage ? find(gone.storage) : NULL;
    if (storage && !--storage->count) forget(gone.storage);
}

static bool remember(Block block) {
    forget(block.address);
    if (!unused_block && block_count == MAX_BLOCKS) {
        is_full = true;
        return false;
    }
    uint32_t index = unused_block ? unused_block : block_count++;
    uint32_t *bucket = &block_buckets[bucket_of(block.address)];
    if (unused_block) unused_block = blocks[index].next;
    block.next = *bucket;
    blocks[index] = block;
    *bucket = index;
    charge(&block, 1);
    return true;
}

static uint64_t random_below(uint64_t limit) {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return (random_state >> 16) % limit;
}

static void adjust_sampling(void) {
    Time now;
    clock_gettime(MONOTONIC, &now);
    int64_t passed = (now.s * 1000000000 + now.ns) / PERIOD_NS - period;
    period += passed;
    if (samples_in_period > MAX_SAMPLES_PER_PERIOD) {
        sampling_bytes *= 2;
        if (sampling_bytes > max_sampling_bytes) max_sampling_bytes = sampling_bytes;
        samples_in_period = MAX_SAMPLES_PER_PERIOD / 2;
    } else if (passed) {
        if (samples_in_period < MAX_SAMPLES_PER_PERIOD / 4)
            while (passed-- > 0 && sampling_bytes > SAMPLING_BYTES) sampling_bytes /= 2;
        samples_in_period = 0;
    }
}

// A sample also stands for the blocks that were skipped, so totals are right on average.
__attribute__((noinline)) static void sample(void *address, size_t size) {
    uint64_t bytes = size;
    if (size < SAMPLING_BYTES) {
        // With a fixed interval, a loop could be sampled at the same line each time.
        bytes_to_next_sample += random_below(2 * SAMPLING_BYTES);
        bytes = SAMPLING_BYTES;
    }
    adjust_sampling();
    if (bytes < sampling_bytes) {
        if (random_below(sampling_bytes) >= bytes) return;
        bytes = sampling_bytes;
    }
    samples_in_period++;
    Block block = {(uintptr_t)address, {bytes}, .count = bytes / (size ? size : 1), .kind = MEMORY};
    if (find_stack(&block.node)) remember(block);
}

// Hooks

// NumPy calls its allocator without the GIL while it reads a text file.
static inline bool may_record(int domain) { return is_on && (domain != NUMPY || PyGILState_Check()); }

static inline void *allocated(int domain, void *address, size_t size) {
    if (address && may_record(domain) && (size >= SAMPLING_BYTES || (bytes_to_next_sample -= size) < 0))
        sample(address, size);
    return address;
}

static inline void freed(int domain, void *address) {
    saw_free = true;
    if (block_buckets[bucket_of((uintptr_t)address)] && may_record(domain)) forget((uintptr_t)address);
}

// A hook uses the same context as the allocator that it wraps, so a thread that reads the allocator during
// the swap cannot pair a function with the wrong context.
#define HOOKS(domain)                                                                    \
    static void *malloc_##domain(void *context, size_t size) {                           \
        return allocated(domain, inner[domain].malloc(context, size), size);             \
    }                                                                                    \
    static void *calloc_##domain(void *context, size_t count, size_t size) {             \
        return allocated(domain, inner[domain].calloc(context, count, size), count * size); \
    }                                                                                    \
    static void *realloc_##domain(void *context, void *old, size_t size) {               \
        void *address = inner[domain].realloc(context, old, size);                       \
        if (address) freed(domain, old);                                                 \
        return allocated(domain, address, size);                                         \
    }                                                                                    \
    static void free_##domain(void *context, void *address, size_t size) {               \
        freed(domain, address);                                                          \
        inner[domain].free(context, address, size);                                      \
    }
HOOKS(MEM)
HOOKS(OBJECT)
HOOKS(NUMPY)

static const Allocator hooks[] = {
    [MEM] = {NULL, malloc_MEM, calloc_MEM, realloc_MEM, free_MEM},
    [OBJECT] = {NULL, malloc_OBJECT, calloc_OBJECT, realloc_OBJECT, free_OBJECT},
    [NUMPY] = {NULL, malloc_NUMPY, calloc_NUMPY, realloc_NUMPY, free_NUMPY},
};

static Allocator hooks_over(int domain, Allocator below) {
    Allocator result = hooks[domain];
    inner[domain] = below;
    result.context = below.context;
    return result;
}

static bool is_hooked(int domain) {
    saw_free = false;
    if (domain == MEM)
        PyMem_Free(PyMem_Malloc(1));
    else
        PyObject_Free(PyObject_Malloc(1));
    return saw_free;
}

// No hook sees PyTorch allocate a storage. So this notes each tensor object, and `measure` sizes it later.
static void *tensor_alloc(void *type, intptr_t items) {
    char *tensor = inner_tensor_alloc(type, items);
    Block block = {(uintptr_t)tensor - tensor_preheader, {++tensors_made}, .kind = NEW_TENSOR};
    if (tensor && is_on && type == tensor_type && find_stack(&block.node)) remember(block);
    return tensor;
}

// What allocations.py calls

// Returns whether the hooks still see frees. A tool whose hooks are older removes ours when it stops.
EXPORT bool is_sampling(void) { return is_on && is_hooked(MEM) && is_hooked(OBJECT); }

EXPORT bool is_noted(uintptr_t address) { return find(address); }

EXPORT void start(const Layout *frames_layout, uint32_t frames) {
    layout = *frames_layout;
    max_frames = frames < MAX_FRAMES ? frames : MAX_FRAMES;
    for (int domain = MEM; domain <= OBJECT; domain++) {
        if (is_hooked(domain)) continue;
        Allocator allocator;
        PyMem_GetAllocator(domain, &allocator);
        allocator = hooks_over(domain, allocator);
        PyMem_SetAllocator(domain, &allocator);
    }
    is_on = true;
}

EXPORT void watch_numpy(Allocator *allocator) {
    if (numpy_allocator) return;
    numpy_allocator = allocator;
    *allocator = hooks_over(NUMPY, *allocator);
}

// `preheader` is how far into its block of memory a tensor's object lies.
EXPORT void watch_tensors(char *type, size_t preheader) {
    TypeAlloc *slot = (TypeAlloc *)(type + TYPE_ALLOC);
    tensor_type = type;
    tensor_preheader = preheader;
    if (has_tensor_hook) return;
    has_tensor_hook = true;
    inner_tensor_alloc = *slot;
    *slot = tensor_alloc;
}

// A hook that another tool has since wrapped stays in place, and records nothing.
EXPORT void stop(void) {
    is_on = false;
    for (int domain = MEM; domain <= OBJECT; domain++) {
        Allocator allocator;
        PyMem_GetAllocator(domain, &allocator);
        if (allocator.malloc == hooks[domain].malloc) PyMem_SetAllocator(domain, &inner[domain]);
    }
    if (numpy_allocator && numpy_allocator->malloc == hooks[NUMPY].malloc) {
        *numpy_allocator = inner[NUMPY];
        numpy_allocator = NULL;
    }
    TypeAlloc *slot = tensor_type ? (TypeAlloc *)(tensor_type + TYPE_ALLOC) : NULL;
    if (slot && *slot == tensor_alloc) {
        *slot = inner_tensor_alloc;
        has_tensor_hook = false;
    }
    // Drop all samples and stacks.
    for (uint32_t each = 0; each < 1 << BUCKET_BITS; each++) block_buckets[each] = node_buckets[each] = 0;
    uint32_t count = node_count;
    node_count = block_count = 1;
    unused_block = nodes[0].bytes = nodes[0].blocks = 0;
    for (uint32_t each = 1; each < count; each++) Py_DecRef(nodes[each].code);
    is_full = false;
    sampling_bytes = max_sampling_bytes = SAMPLING_BYTES;
}

static int by_age(const void *first, const void *second) {
    uint64_t a = blocks[*(const uint32_t *)first].serial, b = blocks[*(const uint32_t *)second].serial;
    return (a > b) - (a < b);
}

// Returns a list of tensors that have not been measured, oldest first.
EXPORT void *new_tensors(void) {
    static uint32_t indices[MAX_TENSORS_AT_ONCE];
    static void *tensors[MAX_TENSORS_AT_ONCE];
    uint32_t count = 0, end = is_sampling() ? block_count : 0;
    // A tensor with no references is being freed by a thread that has released the GIL.
    for (uint32_t each = 1; each < end && count < MAX_TENSORS_AT_ONCE; each++)
        if (blocks[each].kind == NEW_TENSOR && *(uint32_t *)(blocks[each].address + tensor_preheader))
            indices[count++] = each;
    qsort(indices, count, sizeof *indices, by_age);
    // Creating the list may run the garbage collector, so take the references first.
    for (uint32_t each = 0; each < count; each++)
        Py_IncRef(tensors[each] = (void *)(blocks[indices[each]].address + tensor_preheader));
    void *list = PyList_New(count);
    for (uint32_t each = 0; each < count; each++) {
        if (list)
            PyList_SetItem(list, each, tensors[each]);
        else
            Py_DecRef(tensors[each]);
    }
    return list;
}

// Charges a storage to the first tensor that is measured on it, until its last tensor is freed. A `storage`
// of 0 means none. A tensor that is older than the sampling has no stack.
EXPORT void measure(uintptr_t tensor, uintptr_t storage, uint64_t bytes) {
    if (!is_on) return;
    Block *known = find(tensor - tensor_preheader);
    if (known && known->kind == MEASURED_TENSOR) return;
    uint32_t node = known && known->kind == NEW_TENSOR ? known->node : 0;
    // No block of memory has an odd address.
    uintptr_t key = storage ? storage | 1 : 0;
    if (!remember((Block){tensor - tensor_preheader, {key}, .kind = MEASURED_TENSOR}) || !key) return;
    Block *shared = find(key);
    if (shared)
        shared->count++;
    else
        remember((Block){key, {bytes}, .count = 1, .node = node, .kind = STORAGE});
}

// Fills `rows` with the node, bytes and blocks of each stack that holds something, and returns how many.
EXPORT uint32_t snapshot(int64_t (*rows)[3], uint32_t max_rows) {
    uint32_t count = 0;
    for (uint32_t each = 0; each < node_count && count < max_rows; each++) {
        if (!nodes[each].bytes) continue;
        rows[count][0] = each;
        rows[count][1] = nodes[each].bytes;
        rows[count++][2] = nodes[each].blocks;
    }
    return count;
}
