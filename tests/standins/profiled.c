/* A plain C job that starts a CUPTI profiler of its own part-way, as torch.profiler does, or
 * with an argument, before CUDA. Like that profiler, it ignores a buffer that it did not lend. */
#include <stdio.h>
#include <unistd.h>
#include "standin.h"

void gpu_start(void), gpu_synchronize(void);
void gpu_launch(const char *, int64_t, int64_t, int64_t, int64_t, int64_t);
int cuptiActivityRegisterCallbacks(void *, void *), cuptiSubscribe(void **, void *, void *);
int cuptiActivityEnable(uint32_t), cuptiActivityFlushAll(uint32_t);

static uint64_t storage[1 << 14];
static size_t kernels;
static int subscribed;

static void requested(void **buffer, size_t *size, size_t *most) { *buffer = storage, *size = sizeof storage; }
static void completed(void *context, uint32_t stream, void *buffer, size_t size, size_t used) {
  if (buffer == storage) kernels += used / sizeof(Record);
}

static void start_profiler(void) {
  void *handle;
  subscribed = !getenv("NO_CALLBACKS") && cuptiSubscribe(&handle, completed, NULL) == 0;
  cuptiActivityEnable(KERNEL);
  cuptiActivityRegisterCallbacks(requested, completed);
}

int main(int count, char **arguments) {
  if (count > 1) start_profiler();
  gpu_start();
  gpu_launch("before", 3, 1000, 0, 1, 0);
  if (count == 1) start_profiler();
  gpu_launch("after", 5, 1000, 0, 1, 0);
  gpu_synchronize();
  cuptiActivityFlushAll(1);
  printf("subscribed %d, kernels %zu\n", subscribed, kernels);
  fflush(stdout);
  _exit(0);
}
