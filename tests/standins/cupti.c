/* A stand-in for libcupti, with the habits of the real one that a collector has to survive:
 * one client, one subscriber, and buffers that are held until their kernels have ended. */
#include <dlfcn.h>
#include <pthread.h>
#include "standin.h"

typedef void (*Requested)(uint8_t **, size_t *, size_t *);
typedef void (*Completed)(void *, uint32_t, uint8_t *, size_t, size_t);
typedef void (*Callback)(void *, uint32_t, uint32_t, const void *);
typedef struct Buffer { uint8_t *bytes; size_t size, used; uint64_t ends_ns; struct Buffer *next; } Buffer;

/* In a kernel's kind, until a flush finds that it has ended. */
#define INCOMPLETE 0x80000000u

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Requested requested;
static Completed completed;
static Buffer *oldest, *newest;
static Callback callback;
static uint8_t kinds[64], calls[3][1024], callbacks[4][1024];
static size_t dropped;
int standin_flushes, standin_per_thread = 1;
static uint32_t thread_id_type;

static size_t size_of(const uint8_t *record) {
  switch (*(const uint32_t *)record & ~INCOMPLETE) {
  case KERNEL: return 216;
  case DRIVER: case RUNTIME: case CONTEXT: return 40;
  default: return 128;
  }
}

/* Hands over buffers in order, as far as their work has ended. */
static void deliver(int with_newest, int forced) {
  uint64_t now = now_ns();
  for (Buffer *buffer = oldest; buffer && (with_newest || buffer->ends_ns <= now); buffer = buffer->next)
    for (uint8_t *at = buffer->bytes; at < buffer->bytes + buffer->used; at += size_of(at))
      if (*(uint32_t *)at & INCOMPLETE && *(uint64_t *)(at + 24) <= now) *(uint32_t *)at = KERNEL;
  while (oldest && (oldest != newest || with_newest) && (forced || oldest->ends_ns <= now)) {
    Buffer *buffer = oldest;
    for (uint8_t *at = buffer->bytes; forced && at < buffer->bytes + buffer->used; at += size_of(at))
      if (*(uint32_t *)at & INCOMPLETE) *(uint32_t *)at = KERNEL, memset(at + 16, 0, 16);
    if (!(oldest = buffer->next)) newest = NULL;
    completed(NULL, 0, buffer->bytes, buffer->size, buffer->used);
    free(buffer);
  }
}

/* As in the real one, a call that is disabled while a thread is inside it gives its correlation id
 * to all the later kernels of that thread. */
static uint64_t calls_disabled_ns;
static _Thread_local uint32_t stale;

/* And if kernels are disabled during a launch, no later one has a record. */
static _Atomic int launches, is_broken;

static void emit(const Record *record, uint64_t ends_ns) {
  const uint32_t kind = *(const uint32_t *)record->bytes, id = *(const uint32_t *)(record->bytes + 4);
  const size_t size = size_of(record->bytes);
  if (kind == RUNTIME && *(const uint64_t *)(record->bytes + 8) < calls_disabled_ns)
    stale = *(const uint32_t *)(record->bytes + 32);
  pthread_mutex_lock(&lock);
  if (requested && !(kind == KERNEL && is_broken) && (kind == DRIVER || kind == RUNTIME ? calls[kind - 3][id] : kinds[kind])) {
    if (!newest || newest->used + size > newest->size) {
      Buffer *buffer = calloc(1, sizeof *buffer);
      size_t most;
      requested(&buffer->bytes, &buffer->size, &most);
      *(newest ? &newest->next : &oldest) = buffer;
      newest = buffer;
      deliver(0, 0);
    }
    memcpy(newest->bytes + newest->used, record, size);
    if (kind == KERNEL) *(uint32_t *)(newest->bytes + newest->used) |= INCOMPLETE;
    if (kind == KERNEL && stale) memcpy(newest->bytes + newest->used + 92, &stale, sizeof stale);
    newest->used += size;
    if (ends_ns > newest->ends_ns) newest->ends_ns = ends_ns;
  }
  pthread_mutex_unlock(&lock);
}

int cuCtxGetCurrent(uint64_t *context);
static void notify(uint32_t id, uint32_t site, uint32_t correlation, const void *params, const char *kernel) {
  Record data = record_of(site);
  PUT(data, 8, const char *, "cu"), PUT(data, 16, const void *, params), PUT(data, 24, int *, &(int){0}), PUT(data, 32, const char *, kernel);
  PUT(data, 64, uint32_t, correlation);
  cuCtxGetCurrent((uint64_t *)(data.bytes + 40));
  const uint32_t domain = 1 + id / IN_RUNTIME;
  Callback subscriber = callback;
  launches -= id == CU_LAUNCH_KERNEL && site;
  if (subscriber && callbacks[domain][id % IN_RUNTIME]) subscriber(NULL, domain, id % IN_RUNTIME, &data);
  launches += id == CU_LAUNCH_KERNEL && !site;
}

/* A node's handle is its id. */
static void add_node(uint64_t node, uint64_t original) {
  const uint32_t id = original ? 20 : 13;
  Callback subscriber = callback;
  if (subscriber && callbacks[3][id]) subscriber(NULL, 3, id, (void *[]){NULL, NULL, (uint64_t[]){0, 0, node, original}});
}

int cuptiGetGraphNodeId(uint64_t node, uint64_t *id) { return *id = node, 0; }

__attribute__((weak)) void profiler_sees(const char *kernel, uint64_t duration_ns, int traced) {}
static void run(const char *kernel, uint64_t duration_ns) { profiler_sees(kernel, duration_ns, kinds[KERNEL]); }

void standin_attach(const Tool *tool);
__attribute__((constructor)) static void attach(void) {
  static const Tool tool = {emit, notify, run, add_node};
  dropped = setting("STANDIN_DROPPED", 0);
  standin_attach(&tool);
}

int cuptiGetVersion(uint32_t *version) { return *version = setting("STANDIN_CUPTI_VERSION", 130001), 0; }
int cuptiGetTimestamp(uint64_t *time) { return *time = now_ns(), 0; }
int cuptiGetStreamIdEx(void *context, void *stream, uint8_t per_thread, uint32_t *id) { return *id = 7, 0; }
int cuptiGetThreadIdType(uint32_t *type) { return *type = thread_id_type, 0; }
int cuptiSetThreadIdType(uint32_t type) { return thread_id_type = type, 0; }

/* It comes too late once there are callbacks. */
int cuptiActivitySetAttribute(uint32_t attribute, size_t *size, uint8_t *value) {
  return attribute != 9 || *size != 1 || requested || (standin_per_thread = *value, 0);
}

int cuptiActivityDisable(uint32_t kind) {
  is_broken |= kind == KERNEL && kinds[KERNEL] && launches;
  if (kind == DRIVER || kind == RUNTIME) memset(calls[kind - 3], 0, sizeof calls[0]), calls_disabled_ns = now_ns();
  return kinds[kind] = 0;
}

int cuptiActivityEnable(uint32_t kind) {
  int status = setting("STANDIN_CUPTI_ERROR", 0);
  if (kind == SERIAL_KERNEL && kinds[KERNEL]) return 14;
  if (kind == DRIVER || kind == RUNTIME) memset(calls[kind - 3], !status, sizeof calls[0]);
  return kinds[kind] = !status, status;
}

#ifndef BEFORE_12_5
/* As in the real one, enabling a single call does nothing once CUDA is running. */
int cuDeviceGetCount(int *count);
static int can_enable(void) { return cuDeviceGetCount(&(int){0}) != 0; }
int cuptiActivityEnableDriverApi(uint32_t id, uint8_t on) { return calls[1][id] = on && can_enable(), 0; }
int cuptiActivityEnableRuntimeApi(uint32_t id, uint8_t on) { return calls[2][id] = on && can_enable(), 0; }
int cuptiActivityEnable_v2(void *subscriber, uint32_t kind, void *config) { return 0; }

/* STANDIN_RECORD_GROWTH is how many bytes each record has gained since any earlier release. */
int cuptiActivityGetStructSize(uint32_t kind, uint32_t version, size_t *size) {
  *size = size_of((uint8_t *)&kind) + (version ? 0 : setting("STANDIN_RECORD_GROWTH", 0));
  return getenv("STANDIN_RECORD_GROWTH") ? 0 : 27;
}
#endif

int cuptiGetCallbackName(uint32_t domain, uint32_t id, const char **name) {
  static int (*real)(uint32_t, uint32_t, const char **);
  const char *path = getenv("STANDIN_NAMES_FROM");
  if (path && !real) real = dlsym(dlopen(path, RTLD_LAZY), "cuptiGetCallbackName");
  if (real) return real(domain, id, name);
  static const char *names[3][1024] = {
      [1] = {[CU_MEM_ALLOC] = "cuMemAlloc_v2", [CU_LAUNCH_KERNEL] = "cuLaunchKernel",
             [CU_SYNCHRONIZE] = "cuCtxSynchronize",
             [CU_STREAM_CREATE] = "cuStreamCreate", [CU_GRAPH_INSTANTIATE] = "cuGraphInstantiateWithFlags",
             [CU_BEGIN_CAPTURE] = "cuStreamBeginCapture_v2", [CU_END_CAPTURE] = "cuStreamEndCapture"},
      [2] = {[CUDA_GET_DEVICE] = "cudaGetDevice_v3020", [CUDA_MALLOC] = "cudaMalloc_v3020",
             [CUDA_SYNCHRONIZE] = "cudaDeviceSynchronize_v3020", [CUDA_LAUNCH_KERNEL] = "cudaLaunchKernel_v7000"}};
  return !(id < 1024 && (*name = names[domain][id]));
}

/* As in the real one, buffers that are out go to whoever registered last. */
int cuptiActivityRegisterCallbacks(Requested on_request, Completed on_completion) {
  pthread_mutex_lock(&lock);
  requested = on_request, completed = on_completion;
  return pthread_mutex_unlock(&lock);
}

int cuptiActivityFlushAll(uint32_t forced) {
  if (!completed) return 7;
  ++standin_flushes;
  pthread_mutex_lock(&lock);
  deliver(1, forced);
  return pthread_mutex_unlock(&lock);
}

int cuptiActivityGetNextRecord(uint8_t *buffer, size_t size, uint8_t **record) {
  uint8_t *next = *record ? *record + size_of(*record) : buffer;
  if (next >= buffer + size) return 12;
  return *(int32_t *)next > 0 ? (*record = next, 0) : 21;
}

int cuptiActivityGetNumDroppedRecords(void *context, uint32_t stream, size_t *count) {
  return *count = dropped, dropped = 0;
}

int cuptiSubscribe(void **handle, Callback subscriber, void *data) {
  return callback ? 39 : (*handle = &callback, callback = subscriber, 0);
}
int cuptiUnsubscribe(void *handle) { return callback = NULL, memset(callbacks, 0, sizeof callbacks), 0; }
int cuptiEnableCallback(uint32_t on, void *handle, uint32_t domain, uint32_t id) { return callbacks[domain][id] = on, 0; }

/* As in the real one, no thread may be inside a launch. */
void standin_detach(void);
int cuptiFinalize(void) {
  standin_detach();
  if (launches) abort();
  standin_per_thread = 1, requested = NULL, completed = NULL, memset(kinds, 0, sizeof kinds), memset(calls, 0, sizeof calls);
  return cuptiUnsubscribe(NULL);
}
