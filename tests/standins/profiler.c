/* A stand-in for CUPTI's range profiler. Every structure is read as an array of words.
 *
 * A counter's value is the kernel's duration times the length of the counter's name. With
 * STANDIN_CHIP_FROM, passes are planned by that real libcupti, for the chip in STANDIN_CHIP. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>
#include "standin.h"

typedef size_t *Params;
typedef struct { char names[4096]; } Config;
typedef struct { size_t ranges, duration_ns, tensor; } Data;

static size_t enabled, refusals;
static int running, patched;
static Data *data, seen;

#define REAL(params) \
  if (getenv("STANDIN_CHIP_FROM")) \
    return ((int (*)(Params))dlsym(dlopen(getenv("STANDIN_CHIP_FROM"), RTLD_LAZY | RTLD_DEEPBIND), __func__))(params)

/* As in the real one, a measured launch waits for its kernel, and tracing breaks the patch. */
void profiler_sees(const char *kernel, uint64_t duration_ns, int traced) {
  if (!running) return;
  if (!seen.ranges++) seen.duration_ns = traced && patched ? 0 : duration_ns, seen.tensor = !!strstr(kernel, "gemm");
  nanosleep(&(struct timespec){duration_ns / 1000000000, duration_ns % 1000000000}, NULL);
}

int profiler_is_enabled(void) { return enabled; }

static int count(const char *text, const char *part) {
  int found = 0;
  while ((text = strstr(text, part))) found++, text++;
  return found;
}

int cuptiProfilerInitialize(Params p) { return 0; }
int cuptiDeviceGetChipName(Params p) { return p[3] = (size_t)getenv("STANDIN_CHIP"), 0; }
int cuptiProfilerGetCounterAvailability(Params p) { return setting("STANDIN_NO_PERMISSION", 0) ? 35 : 999; }
int cuptiProfilerHostInitialize(Params p) { REAL(p); return p[5] = (size_t)calloc(1, sizeof(Config)), 0; }
int cuptiProfilerHostDeinitialize(Params p) { REAL(p); return free((void *)p[2]), 0; }
int cuptiProfilerHostGetConfigImageSize(Params p) { REAL(p); return p[3] = sizeof(Config), 0; }
int cuptiProfilerHostGetConfigImage(Params p) { REAL(p); return memcpy((void *)p[4], (void *)p[2], p[3]), 0; }

int cuptiProfilerHostConfigAddMetrics(Params p) {
  REAL(p);
  char *names = ((Config *)p[2])->names;
  for (size_t at = 0; at < p[4]; at++) strcat(strcat(names, ((char **)p[3])[at]), " ");
  const char *lacking[] = {"fp4", "fp8_dst", "tensor_src_fp16_", "2_pred"};
  for (int at = 0; at < 4; at++)
    if (count(names, lacking[at])) return 17;
  return 0;
}

int cuptiProfilerHostGetNumOfPasses(Params p) {
  REAL(p);
  const char *names = (char *)p[3];
  const int mixed = count(names, "sass") && count(names, "sass") != count(names, " ");
  return p[4] = 1 + mixed + (count(names, "ops_path") > 4) + count(names, "tensor_src_fp16.sum"), 0;
}

int cuptiProfilerHostEvaluateToGpuValues(Params p) {
  const Data *read = (Data *)p[3];
  for (size_t at = 0; at < p[7]; at++) {
    const char *name = ((char **)p[6])[at];
    const int plain = strstr(name, "duration") || strstr(name, "inst_executed.sum");
    ((double *)p[8])[at] = strstr(name, "hfma2") || (strstr(name, "tensor") && !read->tensor) ? 0 :
                           read->duration_ns * (plain ? 1 : strlen(name));
  }
  return 0;
}

int cuptiRangeProfilerEnable(Params p) {
  if (enabled || refusals++ < setting("STANDIN_COUNTERS_TAKEN", 0)) return 26;
  return p[3] = enabled = 1, 0;
}

int cuptiRangeProfilerSetConfig(Params p) {
  const uint32_t replay_mode = p[7] >> 32;
  if (replay_mode != 3) abort();
  return patched = !!memmem((void *)p[4], p[3], "sass", 4), data = (Data *)p[6], 0;
}

int cuptiRangeProfilerGetCounterDataSize(Params p) { return p[7] = sizeof(Data), 0; }
int cuptiRangeProfilerCounterDataImageInitialize(Params p) { return 0; }
static void take_time(void) { usleep(1000 * setting("STANDIN_PAUSE_MS", 0)); }
int cuptiRangeProfilerStart(Params p) { return take_time(), seen = (Data){0}, running = 1, 0; }
int cuptiRangeProfilerStop(Params p) { return running = 0; }
int cuptiRangeProfilerDecodeData(Params p) { return *data = seen, setting("STANDIN_DECODE_ERROR", 0); }
int cuptiRangeProfilerGetCounterDataInfo(Params p) { return p[4] = ((Data *)p[2])->ranges, 0; }
int cuptiRangeProfilerDisable(Params p) { return take_time(), enabled = 0; }
