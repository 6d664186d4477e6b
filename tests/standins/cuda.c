/* A stand-in for the CUDA driver, with two GPUs. Jobs call the `gpu_` functions. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
#include "standin.h"

static const Tool *tool;
static _Atomic int started, has_context;
static _Atomic uint32_t correlations;
static uint64_t busy_until_ns;
static _Thread_local uint64_t current = 1;
static int has_graph, capturing, shape[6] = {1, 2, 3, 32, 4, 5};
/* The nodes of the latest capture are numbered from `base` + 1, and their clones follow. */
static uint64_t base, nodes, next_node;

void standin_attach(const Tool *attached) { tool = attached; }
static void emit(Record record, uint64_t ends_ns) { if (tool) tool->emit(&record, ends_ns); }

int cuInit(unsigned flags) {
  const char *path = getenv("CUDA_INJECTION64_PATH");
  if (!started && path) {
    void *library = dlopen(path, RTLD_NOW);
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 999;
    ((int (*)(void))dlsym(library, "InitializeInjection"))();
  }
  started = 1;
  return 0;
}

int cuDriverGetVersion(int *version) { return *version = setting("STANDIN_CUDA_VERSION", 13000), 0; }
/* CUDA_VISIBLE_DEVICES may hold one number. */
static int only_device(void) { return setting("CUDA_VISIBLE_DEVICES", -1); }
int cuDeviceGetCount(int *count) { return started ? (*count = only_device() < 0 ? 2 : 1, 0) : 3; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Stand-in %d", device), 0; }
int cuDeviceGetUuid(char *uuid, int device) { return memset(uuid, 0xa0 + (only_device() < 0 ? device : only_device()), 16), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = 80ull << 30, 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  static const int values[128] = {[13] = 1980000, [16] = 132, [36] = 2619000, [37] = 5120, [38] = 50 << 20,
                                  [39] = 2048, [75] = 9, [81] = 233472, [82] = 65536, [106] = 32};
  return *value = values[attribute], 0;
}

int cuCtxGetDevice(int *device) { return *device = 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *active = has_context && !device, 0; }
int cuCtxGetCurrent(uint64_t *context) { return *context = current, 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &capturing, 0; }

/* An event is the time at which the work before it ends. The real call would spoil a capture. */
int cuEventCreate(uint64_t **event, unsigned flags) { return !(*event = calloc(1, sizeof **event)); }
int cuCtxRecordEvent(void *context, uint64_t *event) { return capturing ? abort(), 900 : (*event = busy_until_ns, 0); }
int cuStreamIsCapturing(void *stream, int *status) { return *status = capturing, 0; }
int cuEventQuery(uint64_t *event) { return now_ns() > *event ? 0 : 600; }
int cuEventDestroy_v2(uint64_t *event) { return free(event), 0; }

/* Finalising CUPTI waits for the GPU, kills a job that has a graph, and starts the ids again. */
void standin_detach(void) {
  while (now_ns() <= busy_until_ns) usleep(100);
  if (has_graph) abort();
  correlations = 0;
}

static void tell_runtime(uint32_t id, uint32_t site, uint32_t correlation) {
  if (tool) tool->notify(IN_RUNTIME + id, site, correlation, NULL, NULL);
}

static void announce(uint32_t id) {
  const uint32_t correlation = ++correlations;
  for (int site = 0; tool && site < 2; site++) tool->notify(id, site, correlation, NULL, NULL);
}

void gpu_capture(int64_t on) { base += on * 2 * nodes, nodes *= !on, announce((capturing = on) ? CU_BEGIN_CAPTURE : CU_END_CAPTURE); }
void gpu_add_node(void) { nodes++; if (tool) tool->add_node(base + nodes, 0); }

/* The kernels of graphs that follow are the clones, in turn. */
void gpu_instantiate(int64_t flags) {
  has_graph = 1;
  if (!tool) return;
  tool->notify(CU_GRAPH_INSTANTIATE, 0, ++correlations, (int64_t[]){0, 0, flags}, NULL);
  for (uint64_t node = base + 1; node <= base + nodes; node++) tool->add_node(nodes + node, 0), tool->add_node(nodes + node, node);
  tool->notify(CU_GRAPH_INSTANTIATE, 1, correlations, (int64_t[]){0, 0, flags}, NULL);
}

void gpu_stream(void) { announce(CU_STREAM_CREATE); }

int cuFuncGetAttribute(int *value, int attribute, void *function) {
  return *value = attribute == 4 ? 40 : attribute == 1 ? 1000 : setting("STANDIN_CARVEOUT", -1), 0;
}

static void call(uint32_t kind, uint32_t id, uint32_t correlation, uint64_t start_ns) {
  static __thread uint32_t thread;
  if (!thread) thread = syscall(SYS_gettid);
  Record record = record_of(kind);
  PUT(record, 4, uint32_t, id), PUT(record, 8, uint64_t, start_ns), PUT(record, 16, uint64_t, now_ns());
  PUT(record, 28, uint32_t, thread), PUT(record, 32, uint32_t, correlation);
  emit(record, 0);
}

static Record work(uint32_t kind, uint64_t duration_ns) {
  const uint64_t now = now_ns(), start = busy_until_ns > now ? busy_until_ns : now;
  Record record = record_of(kind);
  PUT(record, 16, uint64_t, start), PUT(record, 24, uint64_t, busy_until_ns = start + duration_ns);
  return record;
}

void gpu_grid(int64_t width) { shape[0] = width; }
void gpu_start(void) { cuInit(0), has_context = 1, emit(record_of(CONTEXT), 0); }

/* `name` must outlive the process. Through the runtime, a launch nests a driver call.
 * STANDIN_INSERT_AT gives the record another layout: its fields from that offset move on by 8 bytes. */
void gpu_launch(const char *name, int64_t count, int64_t duration_ns, int64_t device, int64_t through_runtime, int64_t graph) {
  for (current = 1 + device; count--;) {
    const uint64_t start = now_ns();
    if (through_runtime) call(RUNTIME, CUDA_GET_DEVICE, ++correlations, start);
    const uint32_t correlation = ++correlations;
    uint32_t params[14] = {[8] = 24};
    memcpy(params + 2, shape, sizeof shape);
    if (through_runtime) tell_runtime(CUDA_LAUNCH_KERNEL, 0, correlation);
    if (tool) tool->notify(CU_LAUNCH_KERNEL, 0, correlation, params, name);
    const uint64_t entered = now_ns(); /* A call's own record leaves its callbacks out. */
    if (tool) tool->run(name, duration_ns);
    if (!strcmp(name, "blocked")) usleep(duration_ns / 1000);
    Record kernel = work(KERNEL, duration_ns);
    PUT(kernel, 6, uint16_t, 40), PUT(kernel, 40, uint32_t, device), PUT(kernel, 48, uint32_t, 7);
    memcpy(kernel.bytes + 52, shape, sizeof shape), PUT(kernel, 76, int32_t, 1000), PUT(kernel, 80, int32_t, 24);
    PUT(kernel, 92, uint32_t, correlation), PUT(kernel, 104, const char *, name), PUT(kernel, 156, uint32_t, graph);
    if (graph && nodes) PUT(kernel, 144, uint64_t, base + nodes + 1 + next_node++ % nodes);
    const long carveout = setting("STANDIN_CARVEOUT", -1);
    PUT(kernel, 4, uint8_t, 0x10 | setting("STANDIN_CACHE_CONFIG", 0));
    PUT(kernel, 137, uint8_t, carveout >= 0), PUT(kernel, 138, uint8_t, carveout);
    const long inserted = setting("STANDIN_INSERT_AT", 0), end = setting("STANDIN_INSERT_UP_TO", sizeof kernel);
    if (inserted) memmove(kernel.bytes + inserted + 8, kernel.bytes + inserted, end - inserted - 8);
    emit(kernel, busy_until_ns);
    call(DRIVER, CU_LAUNCH_KERNEL, correlation, entered);
    if (tool) tool->notify(CU_LAUNCH_KERNEL, 1, correlation, params, name);
    if (through_runtime) call(RUNTIME, CUDA_LAUNCH_KERNEL, correlation, start), tell_runtime(CUDA_LAUNCH_KERNEL, 1, correlation);
  }
}

void gpu_call(int64_t domain, int64_t id) { call(domain == 1 ? DRIVER : RUNTIME, id, ++correlations, now_ns()); }

void gpu_transfer(int64_t kind, int64_t direction, int64_t source_kind, int64_t bytes) {
  Record record = work(kind, 1000);
  PUT(record, 4, uint8_t, direction), PUT(record, 5, uint8_t, source_kind), PUT(record, 6, uint8_t, 3);
  PUT(record, 8, uint64_t, bytes), PUT(record, 32, uint32_t, 0), PUT(record, 40, uint32_t, 7);
  PUT(record, kind == PEER ? 60 : 44, uint32_t, ++correlations), PUT(record, kind == PEER ? 80 : 72, uint32_t, 0);
  emit(record, busy_until_ns);
}

/* `operation` is 1 to allocate and 2 to free. With `pool_bytes`, the block is in a pool of that size. */
void gpu_memory(int64_t operation, int64_t address, int64_t bytes, int64_t memory_kind, int64_t pool_bytes) {
  const uint32_t correlation = ++correlations;
  const uint64_t start = now_ns();
  if (tool && operation == 1) tool->notify(CU_MEM_ALLOC, 0, correlation, NULL, NULL);
  Record record = record_of(MEMORY);
  PUT(record, 4, uint32_t, operation), PUT(record, 8, uint32_t, memory_kind), PUT(record, 12, uint32_t, correlation);
  PUT(record, 16, uint64_t, address), PUT(record, 24, uint64_t, bytes), PUT(record, 32, uint64_t, start);
  PUT(record, 52, uint32_t, 0), PUT(record, 60, uint32_t, 7), PUT(record, 72, uint32_t, pool_bytes > 0);
  PUT(record, 80, uint32_t, pool_bytes > 0), PUT(record, 88, uint64_t, 0x9000), PUT(record, 104, uint64_t, pool_bytes);
  if (setting("STANDIN_CUPTI_VERSION", 130001) >= 24) PUT(record, 120, const char *, "/usr/lib/libnccl.so.2");
  emit(record, 0);
  if (operation == 1) call(RUNTIME, CUDA_MALLOC, correlation, start);
}

void gpu_trim_pool(int64_t bytes) {
  Record record = record_of(POOL);
  PUT(record, 4, uint32_t, 3), PUT(record, 8, uint32_t, 1), PUT(record, 12, uint32_t, ++correlations);
  PUT(record, 20, uint32_t, 0), PUT(record, 32, uint64_t, 0x9000), PUT(record, 40, uint64_t, bytes);
  PUT(record, 56, uint64_t, now_ns());
  emit(record, 0);
}

void gpu_synchronize(void) {
  const uint64_t start = now_ns();
  const uint32_t correlation = ++correlations;
  tell_runtime(CUDA_SYNCHRONIZE, 0, correlation);
  if (tool) tool->notify(CU_SYNCHRONIZE, 0, correlation, NULL, NULL);
  while (now_ns() <= busy_until_ns) usleep(100);
  if (tool) tool->notify(CU_SYNCHRONIZE, 1, correlation, NULL, NULL);
  call(RUNTIME, CUDA_SYNCHRONIZE, correlation, start), tell_runtime(CUDA_SYNCHRONIZE, 1, correlation);
}

/* A module's kernels run for as many nanoseconds as their first argument says. With
 * STANDIN_SHARED_GPU, most of them are also held up by another job's time slice. */
int cuGetErrorString(int status, const char **text) { return *text = "out of memory", 0; }
int cuModuleLoadData(void **module, const char *ptx) { return gpu_start(), setting("STANDIN_LOAD_ERROR", 0); }
int cuModuleGetFunction(char **function, void *module, const char *name) { return !(*function = strdup(name)); }
int cuCtxSynchronize(void) { return gpu_synchronize(), 0; }

int cuLaunchKernel(char *function, int x, int y, int z, int width, int height, int depth, int shared, void *stream,
                   uint64_t **arguments, void **extra) {
  memcpy(shape, (int[]){x, y, z, width, height, depth}, sizeof shape);
  const uint64_t held_ns = setting("STANDIN_SHARED_GPU", 0) && correlations % 5 ? 2000000 : 0;
  return gpu_launch(function, 1, *arguments[0] + 2000 + held_ns, 0, 0, 0), 0;
}
