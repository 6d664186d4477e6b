// One library that stands in for the driver, CUPTI's callbacks, the Sanitizer API and NVRTC, as
// `record --accesses` uses them. The real patch runs here on the CPU, a thread at a time.
// `patched.py` makes the job's calls.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <string>

#define HELPER static
#define APART static
#define PATCH int
static struct { unsigned x, y, z; } blockIdx, gridDim{1, 1, 1};
static unsigned sm() { return blockIdx.x; }
static int lane() { return 0; }
static unsigned __activemask() { return 1; }
static unsigned __match_any_sync(unsigned, unsigned long long) { return 1; }
static unsigned __shfl_sync(unsigned, unsigned value, int) { return value; }
#define __ffs __builtin_ffs
#define __clz __builtin_clz
#define __clzll __builtin_clzll
#define __popc __builtin_popcount
#define atomicAdd __sync_fetch_and_add
#define atomicCAS __sync_val_compare_and_swap
#define atomicExch __sync_lock_test_and_set
static void atomicMax(unsigned *at, unsigned value) { *at = value > *at ? value : *at; }

namespace flagging {
#define COUNTING 0
#include "../../crates/collector/src/sources/accesses/patching/patch.cu"
#undef COUNTING
}
namespace counting {
#define COUNTING 1
#include "../../crates/collector/src/sources/accesses/patching/patch.cu"
}

using Callback = void (*)(void *, unsigned, unsigned, const void *);
struct Event { size_t stream; };

static Callback subscriber;
// These outlive the collector's exit handler.
static auto &enabled = *new std::set<std::pair<unsigned, unsigned>>;
static auto &asked = *new std::set<std::pair<size_t, unsigned>>;
static auto &patched = *new std::set<size_t>;
static auto &source = *new std::string;
static bool counts, by_sanitizer;
// As in the real one, it is junk unless it is set for the launch.
static void *launch_data;

static int subscribe(Callback callback) { return subscriber ? 39 : (subscriber = callback, 0); }

extern "C" {
// Streams whose work does not end, as bits, and the stream that is being captured.
size_t standin_stuck, standin_captured, standin_live_buffers;

void standin_notify(unsigned domain, unsigned id, const void *data) {
  if (subscriber && enabled.count({domain, id})) subscriber(nullptr, domain, id, data);
  if (domain == 1 && *(const int *)data) launch_data = (void *)0xbad;
}

#define RUN(name, ...) (counts ? counting::name((counting::Launch *)launch_data, __VA_ARGS__) \
                               : flagging::name((flagging::Launch *)launch_data, __VA_ARGS__))

void standin_execute(size_t module, size_t instruction, size_t block, size_t pc, size_t address, size_t bytes, size_t flags) {
  if (!patched.count(module) || !asked.count({module, instruction})) return;
  blockIdx.x = block;
  switch (instruction) {
  case 3: RUN(gpuscope_access, pc, address, bytes, flags, nullptr); break;
  case 14: RUN(gpuscope_async_copy, pc, address, 0, bytes); break;
  case 30: RUN(gpuscope_bulk_load, pc, address, 0, 0, bytes / 16 | 3 << 16, 1); break;
  case 35: RUN(gpuscope_bulk_store, pc, address, 0, bytes / 16); break;
  case 37: RUN(gpuscope_bulk_reduce, pc, address, 0, bytes / 16); break;
  }
}
size_t standin_patched_modules() { return patched.size(); }

int cuInit(unsigned) {
  if (const char *path = getenv("CUDA_INJECTION64_PATH")) ((int (*)())dlsym(dlopen(path, RTLD_NOW), "InitializeInjection"))();
  return 0;
}
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int) { return *value = attribute == 75 ? 9 : 0, 0; }
int cuCtxGetDevice(int *device) { return *device = 0; }
int cuCtxPushCurrent_v2(size_t) { return 0; }
int cuPointerGetAttribute(int *value, int attribute, size_t address) {
  return address < 1 << 30 ? 1 : (*value = attribute == 2 ? 2 : address >> 44, 0);
}

// Stream 3 is a blocking one, and those above it are not.
int cuStreamIsCapturing(size_t stream, int *status) { return *status = stream == standin_captured, 0; }
int cuStreamGetId(size_t stream, size_t *id) { return *id = by_sanitizer * (100 + (stream ? stream : 1)), 0; }
int cuStreamGetFlags(size_t stream, unsigned *flags) { return *flags = stream > 3, 0; }
int cuStreamGetCtx(size_t, size_t *context) { return *context = 1, 0; }
int cuStreamCreate(size_t *stream, unsigned) { return *stream = 60, 0; }
int cuStreamSynchronize(size_t) { return 0; }

// A kernel's handle points to the number of its arguments, and then their sizes.
int cuFuncGetParamInfo(size_t *, size_t, size_t *, size_t *) { return getenv("STANDIN_OLD_DRIVER") ? 801 : 400; }
int cuKernelGetParamInfo(size_t *kernel, size_t index, size_t *, size_t *size) {
  return getenv("STANDIN_OLD_DRIVER") ? 801 : index < *kernel ? (*size = kernel[index + 1], 0) : 1;
}

int cuEventCreate(Event **event, unsigned) { return *event = new Event{}, 0; }
int cuEventRecord(Event *event, size_t stream) { return event->stream = stream, 0; }
int cuEventQuery(Event *event) { return standin_stuck >> event->stream & 1 ? 600 : 0; }
int cuEventElapsedTime(float *ms, Event *, Event *) { return *ms = 0.25, 0; }

// New memory is full of junk.
int cuMemAlloc_v2(void **made, size_t bytes) {
  if (getenv("STANDIN_GPU_FULL")) return 2;
  return standin_live_buffers++, *made = memset(malloc(bytes), 0x5a, bytes), 0;
}
int cuMemHostAlloc(void **made, size_t bytes, unsigned) { return cuMemAlloc_v2(made, bytes); }
int cuMemFree_v2(void *made) { return standin_live_buffers--, free(made), 0; }
int cuMemFreeHost(void *made) { return cuMemFree_v2(made); }
int cuMemsetD32Async(void *at, unsigned, size_t count, size_t) { return memset(at, 0, count * 4), 0; }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t bytes, size_t) { return memcpy(to, from, bytes), 0; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t bytes, size_t) { return memcpy(to, from, bytes), 0; }

int cuptiGetVersion(unsigned *version) { return *version = 130001, 0; }
int cuptiActivityRegisterCallbacks(void *, void *) { return by_sanitizer ? abort(), 1 : 0; }
int cuptiGetStreamIdEx(size_t, size_t stream, bool per_thread, unsigned *id) { return *id = 100 + (stream ? stream : 1 + per_thread), 0; }
int cuptiActivityEnable(unsigned) { return 0; }
int cuptiSubscribe(void **, Callback callback, void *) { return subscribe(callback); }
int cuptiUnsubscribe(void *) { return subscriber = nullptr, enabled.clear(), 0; }
int cuptiEnableCallback(unsigned, void *, unsigned domain, unsigned id) { return enabled.insert({domain, id}), 0; }

int sanitizerSubscribe(void **, Callback callback, void *) { return by_sanitizer = true, subscribe(callback); }
int sanitizerEnableCallback(unsigned, void *, unsigned domain, unsigned id) { return enabled.insert({domain, id}), 0; }
// As the real one does, it delivers callbacks that were never enabled.
int sanitizerAddPatches(const char *image, size_t context) {
  subscriber(nullptr, 3, 26, &context);
  return counts = !strncmp(image, "-DCOUNTING=1", 12), 0;
}
int sanitizerPatchInstructions(unsigned instruction, size_t module, const char *) {
  return instruction >= 30 && getenv("STANDIN_NO_BULK") ? 1 : (asked.insert({module, instruction}), 0);
}
int sanitizerPatchModule(size_t module) { return getenv("STANDIN_UNPATCHABLE") ? 14 : (patched.insert(module), 0); }
int sanitizerSetLaunchCallbackData(size_t, size_t, size_t, void *data) { return launch_data = data, 0; }

// The "cubin" is the option that says which patch it is.
int nvrtcCreateProgram(size_t *, const char *, const char *, int, void *, void *) { return 0; }
int nvrtcCompileProgram(size_t, int, const char **options) { return std::puts("compiling"), source = options[1], 0; }
int nvrtcGetCUBINSize(size_t, size_t *size) { return *size = source.size(), 0; }
int nvrtcGetCUBIN(size_t, char *cubin) { return source.copy(cubin, source.size()), 0; }
}
