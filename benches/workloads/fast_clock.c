/* Preloaded, it makes the time of day run FAST_CLOCK times as fast. Sleeps keep their length. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <time.h>

static int (*real)(clockid_t, struct timespec *);
static long long start_ns, factor;

__attribute__((constructor)) static void begin(void) {
  struct timespec now;
  real = dlsym(RTLD_NEXT, "clock_gettime");
  real(CLOCK_REALTIME, &now);
  start_ns = now.tv_sec * 1000000000LL + now.tv_nsec;
  factor = atoll(getenv("FAST_CLOCK"));
}

int clock_gettime(clockid_t clock, struct timespec *time) {
  if (!real) begin();
  const int status = real(clock, time);
  if (clock == CLOCK_REALTIME) {
    const long long ns = start_ns + (time->tv_sec * 1000000000LL + time->tv_nsec - start_ns) * factor;
    time->tv_sec = ns / 1000000000, time->tv_nsec = ns % 1000000000;
  }
  return status;
}
