// The least that any injected collector costs: it asks CUPTI for the records that gpuscope asks
// for, and throws them away unread.
#include <cstdlib>
#include <cupti.h>
#include <regex>

static const size_t BUFFER_BYTES = 8 << 20;

static void CUPTIAPI lend(uint8_t **buffer, size_t *size, size_t *most_records) {
  *buffer = static_cast<uint8_t *>(std::malloc(*size = BUFFER_BYTES));
  *most_records = 0;
}

static void CUPTIAPI discard(CUcontext, uint32_t, uint8_t *buffer, size_t, size_t) { std::free(buffer); }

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
