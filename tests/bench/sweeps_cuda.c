/* A stand-in for the driver calls of the sweeps. A launch takes at least a millisecond, and is
 * logged to $STANDIN_LOG. A launch of $STANDIN_FAULT threads breaks the process's context, and
 * one of $STANDIN_CRASH threads kills the process. */
#include <signal.h>
#include <stdio.h>
#include <unistd.h>
#include "standin.h"

enum { ILLEGAL_ADDRESS = 700 };
static int broken, queued;

int cuInit(unsigned flags) { return puts("a library's chatter"), fflush(stdout), 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuModuleLoadData(char **module, const char *ptx) { return *module = strdup(ptx), 0; }
int cuGetErrorString(int status, const char **text) { return *text = "illegal address", 0; }
int cuMemAlloc_v2(uint64_t *address, size_t bytes) { return *address = 1ull << 40, broken; }
int cuMemFree_v2(uint64_t address) { return broken; }
int cuCtxSynchronize(void) { return usleep(1000 * queued), queued = 0, broken; }

int cuModuleGetFunction(char **function, char *module, const char *name) {
  return (*function = strstr(module, name)) ? 0 : 500;
}

int cuLaunchKernel(char *function, unsigned blocks, unsigned y, unsigned z, unsigned width, unsigned height,
                   unsigned depth, unsigned shared, void *stream, uint64_t **arguments, void **extra) {
  const long threads = (long)blocks * width;
  FILE *log = fopen(getenv("STANDIN_LOG"), "a");
  fprintf(log, "%.*s %ld %lu %s\n", (int)strcspn(function, "("), function, threads, *arguments[1],
          getenv("CUDA_VISIBLE_DEVICES"));
  fclose(log);
  if (threads == setting("STANDIN_CRASH", 0)) raise(SIGKILL);
  if (threads == setting("STANDIN_FAULT", 0)) broken = ILLEGAL_ADDRESS;
  return queued++, 0;
}
