/* A stand-in for NVML that can only be read. It lists the two GPUs in the reverse of CUDA's
 * order. CUDA's device N draws a steady 100 * (N + 1) watts. */
#include <stdio.h>
#include "standin.h"

enum { NOT_SUPPORTED = 3, SAMPLE_US = 20000 };
static uint64_t began_ns;

/* A handle is CUDA's number for the device, plus one. */
static unsigned milliwatts(size_t gpu) { return 100000 * gpu; }
static int fine_sensors(void) { return setting("STANDIN_COARSE_SENSORS", 0) ? NOT_SUPPORTED : 0; }

int nvmlInit_v2(void) { return began_ns = now_ns() - 1000000000, setting("STANDIN_NVML_ERROR", 0); }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "580.0"), 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 2, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *gpu) { return *gpu = 2 - index, 0; }
int nvmlDeviceGetName(size_t gpu, char *text, unsigned size) { return snprintf(text, size, "Stand-in %zu", gpu - 1), 0; }
int nvmlDeviceGetEnforcedPowerLimit(size_t gpu, unsigned *limit) { return *limit = 700000, 0; }
int nvmlDeviceGetPowerUsage(size_t gpu, unsigned *power) { return *power = milliwatts(gpu), 0; }
int nvmlDeviceGetClockInfo(size_t gpu, int clock, unsigned *mhz) { return *mhz = clock == 1 ? 1980 : 2619, 0; }
int nvmlDeviceGetTemperature(size_t gpu, int sensor, unsigned *celsius) { return *celsius = 45, fine_sensors() ? 0 : 13; }
int nvmlDeviceGetTemperatureV(size_t gpu, unsigned *reading) { return reading[2] = 45, reading[0] == (12 | 1 << 24) ? fine_sensors() : 25; }
int nvmlDeviceGetMigMode(size_t gpu, unsigned *current, unsigned *pending) { return *current = *pending = setting("STANDIN_MIG", 0), 0; }
int nvmlDeviceGetC2cModeInfoV(size_t gpu, unsigned *enabled) { return *enabled = setting("STANDIN_C2C", 0), 0; }
int nvmlDeviceGetUtilizationRates(size_t gpu, unsigned *rates) { return rates[0] = 90, rates[1] = 30, 0; }
int nvmlDeviceGetMemoryInfo(size_t gpu, uint64_t *bytes) { return bytes[0] = 4096, bytes[1] = 3072, bytes[2] = 1024, 0; }
int nvmlDeviceGetCurrentClocksThrottleReasons(size_t gpu, uint64_t *mask) { return *mask = 4, 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(size_t gpu, unsigned *count, void *list) { return *count = 1, 7; }

int nvmlDeviceGetMemoryInfo_v2(size_t gpu, uint64_t *memory) {
  if ((uint32_t)memory[0] != (40 | 2 << 24)) return 25;
  return memcpy(memory + 1, (uint64_t[]){4096, 24, 3072, 1000}, 32), fine_sensors();
}

int nvmlDeviceGetUUID(size_t gpu, char *text, unsigned size) {
  snprintf(text, size, "GPU-aNaNaNaN-aNaN-aNaN-aNaN-aNaNaNaNaNaN");
  for (; *text; text++) if (*text == 'N') *text = '0' + gpu - 1;
  return 0;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, size_t *gpu) { return *gpu = uuid[5] - '0' + 1, *gpu > 2; }

int nvmlDeviceGetTotalEnergyConsumption(size_t gpu, uint64_t *millijoules) {
  return *millijoules = (now_ns() - began_ns) / 1e9 * milliwatts(gpu), fine_sensors();
}

int nvmlDeviceGetFieldValues(size_t gpu, int count, uint32_t *field) {
  field[6] = 1, field[7] = field[0] == 186 ? fine_sensors() : NOT_SUPPORTED, field[8] = milliwatts(gpu);
  return 0;
}

int nvmlDeviceGetSamples(size_t gpu, int kind, uint64_t after_us, int *type, unsigned *count, uint64_t (*samples)[2]) {
  const uint64_t latest = now_ns() / 1000 / SAMPLE_US;
  *type = 1, *count = 0;
  for (uint64_t tick = latest - 119; tick <= latest; tick++)
    if (tick * SAMPLE_US > after_us) samples[*count][0] = tick * SAMPLE_US, samples[(*count)++][1] = milliwatts(gpu);
  return fine_sensors();
}

/* GPM, on a card with fine sensors. A sample is its time, and a metric is 10 times its id, less 10. */
typedef struct { uint32_t id, status; double value; char *names[3]; } Metric;
typedef struct { uint32_t version, count; uint64_t *earlier, *later; Metric metrics[]; } Metrics;
int nvmlGpmQueryDeviceSupport(size_t gpu, unsigned *support) { return support[1] = !fine_sensors(), support[0] != 1; }
int nvmlGpmSampleAlloc(uint64_t **sample) { return !(*sample = malloc(sizeof **sample)); }
int nvmlGpmSampleFree(uint64_t *sample) { return free(sample), 0; }
int nvmlGpmSampleGet(size_t gpu, uint64_t *sample) { return *sample = now_ns(), setting("STANDIN_GPM_ERROR", 0); }

int nvmlGpmMetricsGet(Metrics *asked) {
  if (asked->version != 1 || *asked->later <= *asked->earlier + 100000000) abort();
  for (Metric *it = asked->metrics; it < asked->metrics + asked->count; it++) it->status = 0, it->value = 10 * it->id - 10;
  return 0;
}
