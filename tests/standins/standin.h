/* What the stand-in driver and the stand-in CUPTI share. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MEMCPY = 1, MEMSET = 2, SERIAL_KERNEL = 3, DRIVER = 4, RUNTIME = 5, CONTEXT = 9, KERNEL = 10, PEER = 22, MEMORY = 49, POOL = 50 };

/* Records are built as bytes, with a junk filling that shows up any read at a wrong offset. */
typedef struct { _Alignas(8) unsigned char bytes[216]; } Record;
#define PUT(record, offset, type, value) memcpy((record).bytes + (offset), &(type){value}, sizeof(type))

static inline Record record_of(uint32_t kind) {
  Record record;
  memset(&record, 0x5a, sizeof record);
  PUT(record, 0, uint32_t, kind);
  return record;
}

static inline uint64_t now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static inline long setting(const char *name, long fallback) {
  const char *text = getenv(name);
  return text ? atol(text) : fallback;
}

/* How the driver reaches CUPTI, once someone has loaded it. */
typedef struct {
  void (*emit)(const Record *record, uint64_t ends_ns);
  /* `site` is 0 as a call starts, and 1 as it ends. A call of the runtime has IN_RUNTIME added. */
  void (*notify)(uint32_t call, uint32_t site, uint32_t correlation, const void *params, const char *kernel);
  void (*run)(const char *kernel, uint64_t duration_ns);
  /* `original` is 0 unless the node is a clone. */
  void (*add_node)(uint64_t node, uint64_t original);
} Tool;

enum { CU_SYNCHRONIZE = 17, CU_STREAM_CREATE = 124, CU_MEM_ALLOC = 243, CU_LAUNCH_KERNEL = 307, CU_END_CAPTURE = 497, CU_BEGIN_CAPTURE = 539, CU_GRAPH_INSTANTIATE = 643 };
enum { IN_RUNTIME = 1024, CUDA_GET_DEVICE = 17, CUDA_MALLOC = 20, CUDA_SYNCHRONIZE = 165, CUDA_LAUNCH_KERNEL = 211 };
