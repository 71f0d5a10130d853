// A stand-in for libnvidia-ml.so.1. Each value is a file, $NVML_STAND_IN/<device>/<key>, read at each call:
// a missing file is "not supported", `error N` fails with that code, and `hang` blocks until it changes.
// A device's `error` file fails all its calls. GPU i is device i; its MIG instance j is 100 * (i + 1) + j.
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9, TIMEOUT = 10, TEXT = 4096 };
typedef unsigned long long u64;
// A handle is the device's number plus one, so that none is null.
typedef uintptr_t handle;
#define NODE ((handle)0)
#define TRY(call) do { int failed = (call); if (failed) return failed; } while (0)

static int slurp(handle device, const char *key, char *text) {
    char path[TEXT];
    const char *folder = getenv("NVML_STAND_IN");
    if (!folder) return NO_DRIVER;
    if (device == NODE) snprintf(path, sizeof path, "%s/%s", folder, key);
    else snprintf(path, sizeof path, "%s/%lu/%s", folder, device - 1, key);
    for (;; usleep(10000)) {
        int file = open(path, O_RDONLY), code;
        if (file < 0) return NOT_SUPPORTED;
        ssize_t length = read(file, text, TEXT - 1);
        close(file);
        text[length > 0 ? length : 0] = 0;
        if (strcmp(text, "hang")) return sscanf(text, "error %d", &code) == 1 ? code : OK;
    }
}

static int get(handle device, const char *key, char *text) {
    int failure = slurp(device, "error", text);
    return failure && failure != NOT_SUPPORTED ? failure : slurp(device, key, text);
}

static int wide(handle device, const char *key, u64 *out) {
    char text[TEXT];
    TRY(get(device, key, text));
    *out = strtoull(text, NULL, 10);
    return OK;
}

static int narrow(handle device, const char *key, unsigned *out) {
    u64 value;
    TRY(wide(device, key, &value));
    *out = value;
    return OK;
}

static int string(handle device, const char *key, char *out, unsigned size) {
    char text[TEXT];
    TRY(get(device, key, text));
    snprintf(out, size, "%s", text);
    return OK;
}

int nvmlInitWithFlags(unsigned flags) { unsigned count; return narrow(NODE, "count", &count); }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *out) { return narrow(NODE, "count", out); }
int nvmlDeviceGetUUID(handle d, char *out, unsigned size) { return string(d, "uuid", out, size); }
int nvmlDeviceGetName(handle d, char *out, unsigned size) { return string(d, "name", out, size); }
int nvmlDeviceGetTemperature(handle d, int sensor, unsigned *out) { return narrow(d, "celsius", out); }
int nvmlDeviceGetPowerUsage(handle d, unsigned *out) { return narrow(d, "power_mw", out); }
int nvmlDeviceGetEnforcedPowerLimit(handle d, unsigned *out) { return narrow(d, "power_limit_mw", out); }
int nvmlDeviceGetMaxClockInfo(handle d, int clock, unsigned *out) { return narrow(d, "max_sm_mhz", out); }
// Only the name that drivers before 535 have, so that the fallback to it is what runs.
int nvmlDeviceGetCurrentClocksThrottleReasons(handle d, u64 *out) { return wide(d, "reasons", out); }
int nvmlDeviceGetMigMode(handle d, unsigned *now, unsigned *next) { return narrow(d, "mig", now); }
int nvmlDeviceGetMaxMigDeviceCount(handle d, unsigned *out) { *out = 7; return OK; }
int nvmlDeviceGetGpuInstanceId(handle d, unsigned *out) { return narrow(d, "instance_id", out); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *out) {
    char text[TEXT];
    *out = index + 1;
    return get(*out, "uuid", text);
}

int nvmlDeviceGetMigDeviceHandleByIndex(handle d, unsigned index, handle *out) {
    return nvmlDeviceGetHandleByIndex_v2(100 * d + index, out) ? NOT_FOUND : OK;
}

int nvmlDeviceGetClockInfo(handle d, int clock, unsigned *out) {
    return narrow(d, clock == 1 ? "sm_mhz" : clock == 2 ? "memory_mhz" : "", out);
}

int nvmlDeviceGetTotalEccErrors(handle d, int kind, int counter, u64 *out) {
    return wide(d, counter ? "" : kind ? "ecc_uncorrected" : "ecc_corrected", out);
}

int nvmlDeviceGetUtilizationRates(handle d, unsigned out[2]) {
    TRY(narrow(d, "busy_percent", &out[0]));
    return narrow(d, "memory_busy_percent", &out[1]);
}

struct memory { u64 total, free, used; };
struct memory_v2 { unsigned version; u64 total, reserved, free, used; };

int nvmlDeviceGetMemoryInfo(handle d, struct memory *out) {
    TRY(wide(d, "total_bytes", &out->total));
    TRY(wide(d, "free_bytes", &out->free));
    out->used = out->total - out->free;
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(handle d, struct memory_v2 *out) {
    TRY(wide(d, "total_bytes", &out->total));
    TRY(wide(d, "free_bytes", &out->free));
    return wide(d, "used_bytes", &out->used);
}

struct process { unsigned pid; u64 used; unsigned instance, compute_instance; };

// `processes` holds pairs of PID and bytes.
int nvmlDeviceGetComputeRunningProcesses_v3(handle d, unsigned *count, struct process *out) {
    char text[TEXT];
    struct process one = {0};
    unsigned room = *count;
    TRY(get(d, "processes", text));
    *count = 0;
    for (int at = 0, length; sscanf(text + at, "%u %llu%n", &one.pid, &one.used, &length) == 2; at += length)
        if (++*count <= room) out[*count - 1] = one;
    return *count > room ? TOO_SMALL : OK;
}

// The rest of what torch looks up. It lists a GPU's processes in an out-of-memory message.
int nvmlSystemGetCudaDriverVersion_v2(int *out) { *out = 13000; return OK; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetComputeRunningProcesses(handle d, unsigned *count, void *out) { *count = 0; return OK; }

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, handle *out) {
    unsigned bus;
    return sscanf(id, "%*x:%x", &bus) == 1 ? nvmlDeviceGetHandleByIndex_v2(bus, out) : NOT_FOUND;
}

struct field { unsigned id, scope; int64_t time, latency; int type, result; u64 value; };

// `field_<id>` holds a count, its rise per second, and its width in bits.
int nvmlDeviceGetFieldValues(handle d, int count, struct field *fields) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    for (struct field *field = fields; field < fields + count; field++) {
        char key[32], text[TEXT];
        u64 start = 0, per_s = 0, bits = 64;
        snprintf(key, sizeof key, "field_%u", field->id);
        if ((field->result = get(d, key, text))) continue;
        sscanf(text, "%llu %llu %llu", &start, &per_s, &bits);
        field->value = start + per_s * now.tv_sec + (u64)(per_s * (now.tv_nsec / 1e9));
        field->type = bits == 32 ? 1 : 3;
        if (bits == 32) field->value &= 0xffffffff;
    }
    return OK;
}

struct metric { unsigned id; int result; double value; char *names[3]; };
struct metrics { unsigned version, count; handle *before, *after; struct metric each[]; };

int nvmlGpmSampleAlloc(handle **out) { *out = calloc(1, sizeof **out); return OK; }
int nvmlGpmSampleFree(handle *sample) { free(sample); return OK; }
int nvmlGpmSampleGet(handle d, handle *sample) { *sample = d; return OK; }
int nvmlGpmQueryDeviceSupport(handle d, unsigned out[2]) { return narrow(d, "gpm", &out[1]); }

int nvmlGpmMigSampleGet(handle d, unsigned wanted, handle *sample) {
    unsigned id;
    for (*sample = 100 * d + 1; !narrow(*sample, "instance_id", &id); ++*sample)
        if (id == wanted) return OK;
    return NOT_FOUND;
}

int nvmlGpmMetricsGet(struct metrics *request) {
    for (struct metric *metric = request->each; metric < request->each + request->count; metric++) {
        char key[32], text[TEXT];
        snprintf(key, sizeof key, "gpm_%u", metric->id);
        metric->result = get(*request->after, key, text);
        metric->value = metric->result ? 0 : atof(text);
    }
    return OK;
}

struct event { handle device; u64 type, data; unsigned instance, compute_instance; };

// `xids` has a line for each event: GPU, code, MIG instance. As with the driver, earlier ones are not replayed.
int nvmlEventSetCreate(FILE **out) {
    char path[TEXT];
    snprintf(path, sizeof path, "%s/xids", getenv("NVML_STAND_IN"));
    *out = fopen(path, "re");
    return *out ? fseek(*out, 0, SEEK_END) : NOT_SUPPORTED;
}

int nvmlEventSetFree(FILE *events) { return fclose(events); }
int nvmlDeviceRegisterEvents(handle d, u64 types, FILE *events) { return types == 8 ? OK : NOT_SUPPORTED; }

int nvmlEventSetWait_v2(FILE *events, struct event *out, unsigned timeout_ms) {
    clearerr(events);
    if (fscanf(events, "%lu %llu %u", &out->device, &out->data, &out->instance) != 3) return TIMEOUT;
    out->device++;
    out->type = 8;
    return OK;
}
