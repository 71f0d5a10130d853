// Only entry uprobes: a return uprobe aborts the job if an exception unwinds through its frame. The programs
// read the job's memory and never write to it. SITE_*, FIELD_* and FIELDS come from plan.py.

// As `Event` in events.py.
struct event {
    u64 time_ns;
    u64 work;
    u64 caller;
    // The group or communicator, and its name or hash.
    u64 address;
    u64 name;
    s64 seq;
    s64 elements;
    s64 device;
    s32 rank;
    s32 size;
    s32 peer;
    u8 site;
    u8 op;
    u8 dtype;
    u8 failed;
};

// One for each library of a process.
struct layout {
    u64 lost;
    u64 offsets[FIELDS];
};

// The agent replaces these two maps with its own, for each process.
BPF_ARRAY(layouts, struct layout, 1);
BPF_RINGBUF_OUTPUT(events, 1);

#ifdef ARCH_X86_64
// Positions in struct pt_regs of rdi, rsi, rdx, rcx, r8, r9 and rsp.
#define REGISTER(n) ((n) == 0 ? 14 : (n) == 1 ? 13 : (n) == 2 ? 12 : (n) == 3 ? 11 : (n) == 4 ? 9 : 8)
#define SEVENTH_ARGUMENT word(ctx->registers[19] + 8)
#define RETURN_ADDRESS word(ctx->registers[19])
// A returned object's address takes the first argument's register.
#define RETURNED_OBJECT 1
#else
#define REGISTER(n) (n)
#define SEVENTH_ARGUMENT ARGUMENT(6)
#define RETURN_ADDRESS (ctx->registers[30])
#define RETURNED_OBJECT 0
#endif
#define ARGUMENT(n) (ctx->registers[REGISTER(n)])

#define NO_WAKEUP 1
#define UNKNOWN_DTYPE 255
#define C10D_ALLREDUCE 1
#define C10D_ALLGATHER 4
#define C10D_REDUCE_SCATTER 9
#define C10D_SEND 12
#define C10D_COALESCED 17
#define C10D_REDUCE_SCATTER_COALESCED 19
#define C10D_UNKNOWN 255
// The first eight characters of "pt_autograd_0", as a little-endian word.
#define AUTOGRAD_THREAD 0x676f7475615f7470ULL
#define NAME_WORDS 32
#define DEVICE_WORDS 8
#define HASHED_NAME (1ULL << 63)

struct context {
    u64 registers[31];
};

static __always_inline u64 read_unsigned(u64 address, u32 bytes) {
    u64 value = 0;
    bpf_probe_read_user(&value, bytes, (void *)address);
    return value;
}

static __always_inline u64 word(u64 address) { return read_unsigned(address, 8); }

static __always_inline struct layout *begin(struct event *event, u8 site) {
    int first = 0;
    event->time_ns = bpf_ktime_get_ns();
    event->site = site;
    event->seq = -1;
    event->peer = -1;
    return layouts.lookup(&first);
}

// Declares `event` and `layout`. The verifier demands the check, although the one layout always exists.
#define BEGIN_OR_RETURN(site)                    \
    struct event event = {};                     \
    struct layout *layout = begin(&event, site); \
    if (!layout)                                 \
        return 0

// The agent empties the ring once a second, and waking it would cost the job an interrupt.
static __always_inline int emit(struct event *event, struct layout *layout) {
    if (events.ringbuf_output(event, sizeof(struct event), NO_WAKEUP))
        __sync_fetch_and_add(&layout->lost, 1);
    return 0;
}

static __always_inline int emit_work(u8 site, u64 work, u64 address) {
    struct event event = {.work = work, .address = address};
    struct layout *layout = begin(&event, site);
    return layout ? emit(&event, layout) : 0;
}

static __always_inline void read_membership(struct event *event, u64 address, u64 rank_offset) {
    u64 both = word(address + rank_offset);
    event->address = address;
    event->rank = both;
    event->size = both >> 32;
}

static __always_inline u64 mix(u64 hash, u64 value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15ULL;
    return hash ^ hash >> 32;
}

// Up to seven characters as they are, more as a hash with its top bit set, and 0 if it is not text.
// In both of libstdc++'s ABIs a string starts with a pointer to its characters.
static __always_inline u64 read_name(u64 string) {
    u64 words[NAME_WORDS] = {};
    long length = bpf_probe_read_user_str(words, sizeof(words), (void *)word(string));
    if (length <= 0)
        return 0;
    if (length <= 8)
        return words[0];
    u64 hash = 0, bits = 0;
#pragma unroll
    for (int i = 0; i < NAME_WORDS; i++) {
        bits |= words[i];
        hash = mix(hash, words[i]);
    }
    return bits & 0x8080808080808080ULL ? 0 : hash | HASHED_NAME;
}

static __always_inline void read_group(struct event *event, struct layout *layout, u64 group) {
    read_membership(event, group, layout->offsets[FIELD_GROUP_RANK]);
    event->name = read_name(group + layout->offsets[FIELD_GROUP_NAME]);
}

// The size of an array that holds one tensor, or several that are known to be alike.
static __always_inline void read_array(struct event *event, struct layout *layout, u64 first, u64 count, int alike) {
    u64 numel = layout->offsets[FIELD_TENSOR_NUMEL];
    if (!numel || !count || (count > 1 && !(alike && count == event->size)))
        return;
    u64 tensor = word(first), dtype = read_unsigned(tensor + numel + 8, 2);
    event->elements = word(tensor + numel) * count;
    event->dtype = dtype < UNKNOWN_DTYPE ? dtype : UNKNOWN_DTYPE;
}

static __always_inline void read_tensors(struct event *event, struct layout *layout, u64 vector, int alike) {
    u64 first = word(vector);
    read_array(event, layout, first, (word(vector + 8) - first) / 8, alike);
}

static __always_inline u8 read_op(struct layout *layout, u64 work) {
    u64 offset = layout->offsets[FIELD_WORK_OP];
    return offset ? read_unsigned(work + offset, 1) : C10D_UNKNOWN;
}

int gloo_enqueue(struct context *ctx) {
    BEGIN_OR_RETURN(SITE_GLOO_ENQUEUE);
    u64 group = ARGUMENT(0), work = word(ARGUMENT(1));
    event.work = work;
    read_group(&event, layout, group);
    // The work's own number also counts sends and receives, so it differs between members. This one is the
    // tag by which they find each other on the wire.
    if (layout->offsets[FIELD_GLOO_COUNTER])
        event.seq = read_unsigned(group + layout->offsets[FIELD_GLOO_COUNTER], 4);
    event.op = read_op(layout, work);
    if (layout->offsets[FIELD_WORK_OUTPUTS]) {
        u64 outputs = work + layout->offsets[FIELD_WORK_OUTPUTS], lists = word(outputs);
        if (word(outputs + 8) - lists == 3 * sizeof(u64))
            read_tensors(&event, layout, lists, event.op == C10D_ALLGATHER);
    }
    return emit(&event, layout);
}

int gloo_finish(struct context *ctx) { return emit_work(SITE_GLOO_FINISH, ARGUMENT(0), 0); }

// The work does not exist yet: the thread ties this event to the one from the work's constructor.
static __always_inline int gloo_post(struct context *ctx, u8 site, s32 peer) {
    BEGIN_OR_RETURN(site);
    event.work = bpf_get_current_pid_tgid();
    event.peer = peer;
    read_group(&event, layout, ARGUMENT(RETURNED_OBJECT));
    read_tensors(&event, layout, ARGUMENT(RETURNED_OBJECT + 1), 0);
    return emit(&event, layout);
}

int gloo_send(struct context *ctx) { return gloo_post(ctx, SITE_GLOO_SEND, ARGUMENT(RETURNED_OBJECT + 2)); }
int gloo_recv(struct context *ctx) { return gloo_post(ctx, SITE_GLOO_RECV, ARGUMENT(RETURNED_OBJECT + 2)); }
int gloo_recv_any(struct context *ctx) { return gloo_post(ctx, SITE_GLOO_RECV_ANY, -1); }
int gloo_work(struct context *ctx) { return emit_work(SITE_GLOO_WORK, ARGUMENT(0), bpf_get_current_pid_tgid()); }
int gloo_wait(struct context *ctx) { return emit_work(SITE_GLOO_WAIT, ARGUMENT(0), 0); }

int gloo_waited(struct context *ctx) {
    BEGIN_OR_RETURN(SITE_GLOO_WAITED);
    event.work = ARGUMENT(0);
    event.failed = word(ARGUMENT(1)) != 0;
    // It means something only if the work is a receive.
    if (layout->offsets[FIELD_WORK_SOURCE])
        event.peer = read_unsigned(event.work + layout->offsets[FIELD_WORK_SOURCE], 4);
    return emit(&event, layout);
}

// torch gives all coalesced collectives one type. The sizes of their first tensors tell them apart.
static __always_inline u8 coalesced_op(u64 in, u64 out, u64 size) {
    if (in == out)
        return in && in + 1 ? C10D_ALLREDUCE : C10D_UNKNOWN;
    return out == in * size ? C10D_ALLGATHER : in == out * size ? C10D_REDUCE_SCATTER : C10D_UNKNOWN;
}

static __always_inline void read_work_size(struct event *event, struct layout *layout, u64 work) {
    u64 numel = layout->offsets[FIELD_TORCH_WORK_NUMEL], tensor_numel = layout->offsets[FIELD_TENSOR_NUMEL];
    u64 outputs = numel ? word(work + layout->offsets[FIELD_TORCH_WORK_OUTPUTS]) : 0;
    if (!outputs)
        return;
    u64 in = word(work + numel), out = word(work + numel + 8), first = word(outputs);
    int coalesced = event->op == C10D_COALESCED || event->op == C10D_REDUCE_SCATTER_COALESCED;
    if (event->op == C10D_COALESCED)
        event->op = coalesced_op(in, out, event->size);
    if (!tensor_numel || (coalesced && word(outputs + 8) - first != 8))
        return;
    u64 dtype = read_unsigned(word(first) + tensor_numel + 8, 2);
    event->elements = in > out ? in : out;
    event->dtype = dtype < UNKNOWN_DTYPE ? dtype : UNKNOWN_DTYPE;
}

int torch_enqueue(struct context *ctx) {
    BEGIN_OR_RETURN(SITE_TORCH_ENQUEUE);
    u64 group = ARGUMENT(0), work = word(ARGUMENT(1));
    u64 is_p2p = read_unsigned(work + layout->offsets[FIELD_TORCH_WORK_IS_P2P], 1);
    read_group(&event, layout, group);
    event.caller = word(group);
    event.seq = word(work + layout->offsets[FIELD_TORCH_WORK_SEQ]);
    // The number was just taken from one of the group's two counters.
    event.failed = is_p2p > 1 || (u64)event.seq > word(group + layout->offsets[FIELD_TORCH_COUNTERS] + 8 * is_p2p);
    event.op = is_p2p ? C10D_SEND : read_op(layout, work);
    if (!is_p2p)
        read_work_size(&event, layout, work);
    return emit(&event, layout);
}

// What a work does not hold: the peer of a send or receive, and that an all-reduce is a barrier.
// The counter, as the call finds it, ties this event to its work.
static __always_inline int torch_call(struct context *ctx, u8 site, int is_p2p) {
    BEGIN_OR_RETURN(site);
    u64 group = ARGUMENT(RETURNED_OBJECT);
    read_group(&event, layout, group);
    event.caller = word(group);
    if (layout->offsets[FIELD_TORCH_COUNTERS])
        event.seq = word(group + layout->offsets[FIELD_TORCH_COUNTERS] + 8 * is_p2p);
    if (is_p2p) {
        event.peer = ARGUMENT(RETURNED_OBJECT + 2);
        read_tensors(&event, layout, ARGUMENT(RETURNED_OBJECT + 1), 0);
    }
    return emit(&event, layout);
}

int torch_send(struct context *ctx) { return torch_call(ctx, SITE_TORCH_SEND, 1); }
int torch_recv(struct context *ctx) { return torch_call(ctx, SITE_TORCH_RECV, 1); }
int torch_barrier(struct context *ctx) { return torch_call(ctx, SITE_TORCH_BARRIER, 0); }

int nccl2_send(struct context *ctx) { return torch_call(ctx, SITE_NCCL2_SEND, 1); }
int nccl2_recv(struct context *ctx) { return torch_call(ctx, SITE_NCCL2_RECV, 1); }

// `work` is the first eight characters of the work's name.
int nccl2_begin(struct context *ctx) {
    BEGIN_OR_RETURN(SITE_NCCL2_BEGIN);
    u64 group = word(word(ARGUMENT(0) + layout->offsets[FIELD_NCCL2_WORK_STATE])), length = ARGUMENT(1);
    read_group(&event, layout, group);
    event.caller = word(group);
    event.work = word(ARGUMENT(2)) & (length < 8 ? (1ULL << 8 * length) - 1 : ~0ULL);
    read_array(&event, layout, ARGUMENT(3), ARGUMENT(4), 0);
    return emit(&event, layout);
}

// `work` is the work's state, which is what its queue holds.
int nccl2_enqueue(struct context *ctx) {
    BEGIN_OR_RETURN(SITE_NCCL2_ENQUEUE);
    u64 group = ARGUMENT(0) - layout->offsets[FIELD_NCCL2_QUEUES];
    read_group(&event, layout, group);
    event.caller = word(group);
    event.work = word(word(ARGUMENT(1)) + layout->offsets[FIELD_NCCL2_WORK_STATE]);
    event.seq = word(event.work + layout->offsets[FIELD_NCCL2_STATE_SEQ]);
    event.failed = word(event.work) != group || (u64)event.seq > word(group + layout->offsets[FIELD_NCCL2_COUNTER]);
    return emit(&event, layout);
}

// `work` is set for a pass that starts on a device's autograd thread: a recomputation inside another pass.
int backward(struct context *ctx) {
    u64 name[2] = {};
    bpf_get_current_comm(name, sizeof(name));
    return emit_work(SITE_BACKWARD, name[0] == AUTOGRAD_THREAD, 0);
}

int graph_launch(struct context *ctx) { return emit_work(SITE_GRAPH_LAUNCH, 0, 0); }
int gradients_queued(struct context *ctx) { return emit_work(SITE_GRADIENTS_QUEUED, 0, 0); }
int cuda_malloc(struct context *ctx) { return emit_work(SITE_CUDA_MALLOC, 0, 0); }
int cuda_free(struct context *ctx) { return emit_work(SITE_CUDA_FREE, 0, 0); }

// One of XLA's collectives hits four uprobes in turn, on one thread: its kind, launch, group and end.
#define XLA_PROGRAM(name, site) int name(struct context *ctx) { return emit_work(site, bpf_get_current_pid_tgid(), 0); }
XLA_PROGRAM(xla_all_reduce, SITE_XLA_ALL_REDUCE)
XLA_PROGRAM(xla_all_gather, SITE_XLA_ALL_GATHER)
XLA_PROGRAM(xla_reduce_scatter, SITE_XLA_REDUCE_SCATTER)
XLA_PROGRAM(xla_all_to_all, SITE_XLA_ALL_TO_ALL)
XLA_PROGRAM(xla_permute, SITE_XLA_PERMUTE)
XLA_PROGRAM(xla_finish, SITE_XLA_FINISH)

int xla_connect(struct context *ctx) { return emit_work(SITE_XLA_CONNECT, 0, 0); }
int xla_shutdown(struct context *ctx) { return emit_work(SITE_XLA_SHUTDOWN, 0, 0); }

// `seq` is the launch's id, which is the first member of the parameters.
int xla_launch(struct context *ctx) {
    BEGIN_OR_RETURN(SITE_XLA_LAUNCH);
    event.work = bpf_get_current_pid_tgid();
    event.seq = read_unsigned(ARGUMENT(RETURNED_OBJECT + 1), 4);
    return emit(&event, layout);
}

// A group is named by a hash of its size, its first devices and its last.
int xla_group(struct context *ctx) {
    BEGIN_OR_RETURN(SITE_XLA_GROUP);
    u64 vector = ARGUMENT(RETURNED_OBJECT + 1) + layout->offsets[FIELD_XLA_DEVICES];
    u64 width = layout->offsets[FIELD_XLA_DEVICE_BYTES] == 8 ? 8 : 4;
    u64 first = word(vector), bytes = word(vector + 8) - first;
    u64 words[DEVICE_WORDS] = {};
    bpf_probe_read_user(words, bytes < sizeof(words) ? bytes : sizeof(words), (void *)first);
    u64 hash = mix(bytes, read_unsigned(first + bytes - width, 4));
#pragma unroll
    for (int i = 0; i < DEVICE_WORDS; i++)
        hash = mix(hash, words[i]);
    event.work = bpf_get_current_pid_tgid();
    event.address = first;
    event.name = hash | HASHED_NAME;
    event.rank = ARGUMENT(RETURNED_OBJECT + 2);
    event.size = bytes / width;
    event.device = read_unsigned(first + event.rank * width, 4);
    return emit(&event, layout);
}

// `counter` is the collective's ncclFunc_t. NCCL makes the others from sends and receives, and counts none.
static __always_inline int nccl(struct context *ctx, u8 site, int counter, u64 elements, u32 dtype, s32 peer,
                                u64 communicator) {
    struct event event = {.work = bpf_get_current_pid_tgid(), .caller = RETURN_ADDRESS};
    struct layout *layout = begin(&event, site);
    if (!layout)
        return 0;
    u64 rank = layout->offsets[FIELD_NCCL_RANK], counters = layout->offsets[FIELD_NCCL_COUNTERS];
    read_membership(&event, communicator, rank);
    event.name = word(communicator + rank - 8);
    event.elements = elements;
    event.dtype = dtype < UNKNOWN_DTYPE ? dtype : UNKNOWN_DTYPE;
    event.peer = peer;
    if (layout->offsets[FIELD_NCCL_DEVICE])
        event.device = read_unsigned(communicator + layout->offsets[FIELD_NCCL_DEVICE], 4);
    if (counters && counter >= 0) {
        event.work = communicator + counters + 8 * counter;
        event.seq = word(event.work);
    }
    return emit(&event, layout);
}

static __always_inline int nccl_group(struct context *ctx, u8 site) {
    struct event event = {.work = bpf_get_current_pid_tgid(), .caller = RETURN_ADDRESS};
    struct layout *layout = begin(&event, site);
    return layout ? emit(&event, layout) : 0;
}

int nccl_group_start(struct context *ctx) { return nccl_group(ctx, SITE_NCCL_GROUP_START); }
int nccl_group_end(struct context *ctx) { return nccl_group(ctx, SITE_NCCL_GROUP_END); }

// After the name come the arguments of `nccl`: site, counter, elements, dtype, peer and communicator.
#define NCCL_PROGRAM(name, ...) int name(struct context *ctx) { return nccl(ctx, __VA_ARGS__); }
NCCL_PROGRAM(nccl_broadcast, SITE_NCCL_BROADCAST, 0, ARGUMENT(2), ARGUMENT(3), -1, ARGUMENT(5))
NCCL_PROGRAM(nccl_bcast, SITE_NCCL_BCAST, 0, ARGUMENT(1), ARGUMENT(2), -1, ARGUMENT(4))
NCCL_PROGRAM(nccl_reduce, SITE_NCCL_REDUCE, 1, ARGUMENT(2), ARGUMENT(3), -1, SEVENTH_ARGUMENT)
NCCL_PROGRAM(nccl_all_gather, SITE_NCCL_ALL_GATHER, 2, ARGUMENT(2), ARGUMENT(3), -1, ARGUMENT(4))
NCCL_PROGRAM(nccl_reduce_scatter, SITE_NCCL_REDUCE_SCATTER, 3, ARGUMENT(2), ARGUMENT(3), -1, ARGUMENT(5))
NCCL_PROGRAM(nccl_all_reduce, SITE_NCCL_ALL_REDUCE, 4, ARGUMENT(2), ARGUMENT(3), -1, ARGUMENT(5))
NCCL_PROGRAM(nccl_all_to_all, SITE_NCCL_ALL_TO_ALL, -1, ARGUMENT(2), ARGUMENT(3), -1, ARGUMENT(4))
NCCL_PROGRAM(nccl_gather, SITE_NCCL_GATHER, -1, ARGUMENT(2), ARGUMENT(3), -1, ARGUMENT(5))
NCCL_PROGRAM(nccl_scatter, SITE_NCCL_SCATTER, -1, ARGUMENT(2), ARGUMENT(3), -1, ARGUMENT(5))
NCCL_PROGRAM(nccl_send, SITE_NCCL_SEND, -1, ARGUMENT(1), ARGUMENT(2), ARGUMENT(3), ARGUMENT(4))
NCCL_PROGRAM(nccl_recv, SITE_NCCL_RECV, -1, ARGUMENT(1), ARGUMENT(2), ARGUMENT(3), ARGUMENT(4))
