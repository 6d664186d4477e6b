// The least that any injected collector costs: it asks CUPTI for the records that gpuscope asks
// for, and throws them away unread.
#include <cstdlib>
#include <cupti.h>
#include <mutex>
#include <regex>
#include <vector>

static const size_t BUFFER_BYTES = 1 << 20;
// Fresh buffers would add page faults. These are never destroyed, since CUPTI outlives statics.
static auto &spare = *new std::vector<uint8_t *>;
static auto &guard = *new std::mutex;

static void CUPTIAPI lend(uint8_t **buffer, size_t *size, size_t *most_records) {
  const std::lock_guard<std::mutex> held(guard);
  if (spare.empty()) spare.push_back(static_cast<uint8_t *>(std::malloc(BUFFER_BYTES)));
  *buffer = spare.back();
  spare.pop_back();
  *size = BUFFER_BYTES;
  *most_records = 0;
}

static void CUPTIAPI discard(CUcontext, uint32_t, uint8_t *buffer, size_t, size_t) {
  const std::lock_guard<std::mutex> held(guard);
  spare.push_back(buffer);
}

extern "C" int InitializeInjection() {
  cuptiActivityRegisterCallbacks(lend, discard);
  for (auto kind : {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET,
                    CUPTI_ACTIVITY_KIND_MEMORY2, CUPTI_ACTIVITY_KIND_MEMORY_POOL})
    cuptiActivityEnable(kind);
  const std::regex wanted("Launch|Memcpy|Memset|Synchronize");
  for (uint32_t id = 1; id < 2048; id++) {
    const char *name;
    if (!cuptiGetCallbackName(CUPTI_CB_DOMAIN_RUNTIME_API, id, &name) && std::regex_search(name, wanted))
      cuptiActivityEnableRuntimeApi(id, 1);
    if (!cuptiGetCallbackName(CUPTI_CB_DOMAIN_DRIVER_API, id, &name) && std::regex_search(name, wanted))
      cuptiActivityEnableDriverApi(id, 1);
  }
  std::atexit([] { cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED); });
  return 1;
}
