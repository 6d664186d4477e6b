/* A stand-in NVML with one GPU whose clocks can be locked. The locks are kept in the file that
   STANDIN_CLOCKS names, so that every process sees them. Its job is bound by memory down to
   1,200 MHz. With STANDIN_DENY set, locking needs a permission that the caller lacks. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { SUCCESS, INVALID_ARGUMENT = 2, NO_PERMISSION = 4, UNKNOWN = 999 };

static volatile struct { unsigned sm_mhz, locks; } *state;

static unsigned sm_mhz(void) { return state->sm_mhz ? state->sm_mhz : 2000; }

int nvmlInit_v2(void) {
    int file = open(getenv("STANDIN_CLOCKS"), O_RDWR);
    state = mmap(0, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return state == MAP_FAILED ? UNKNOWN : SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 1, SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu) {
    return *gpu = &state, index ? INVALID_ARGUMENT : SUCCESS;
}

int nvmlDeviceGetSupportedMemoryClocks(void *gpu, unsigned *count, unsigned *mhz) {
    return *count = 1, *mhz = 3000, SUCCESS;
}

int nvmlDeviceGetSupportedGraphicsClocks(void *gpu, unsigned memory, unsigned *count, unsigned *mhz) {
    for (*count = 0; *count < 30; ++*count) mhz[*count] = 2000 - 50 * *count;
    return SUCCESS;
}

int nvmlDeviceGetClockInfo(void *gpu, int kind, unsigned *mhz) {
    return *mhz = kind == 2 ? 3000 : sm_mhz(), SUCCESS;
}

int nvmlDeviceGetPowerUsage(void *gpu, unsigned *milliwatts) {
    return *milliwatts = 200000 + sm_mhz() * sm_mhz() / 10, SUCCESS;
}

int nvmlDeviceGetUtilizationRates(void *gpu, unsigned *percent) {
    percent[0] = 100;
    percent[1] = sm_mhz() < 1200 ? 80 * sm_mhz() / 1200 : 80;
    return SUCCESS;
}

int nvmlDeviceSetGpuLockedClocks(void *gpu, unsigned low, unsigned high) {
    if (getenv("STANDIN_DENY")) return NO_PERMISSION;
    state->sm_mhz = high;
    state->locks++;
    return SUCCESS;
}

int nvmlDeviceResetGpuLockedClocks(void *gpu) {
    if (getenv("STANDIN_DENY")) return NO_PERMISSION;
    return state->sm_mhz = 0, SUCCESS;
}
