/* A job that makes every kind of NVTX range, built against NVIDIA's own NVTX header. */
#include <nvtx3/nvToolsExt.h>

void gpu_start(void);

int main(void) {
  nvtxNameOsThreadA(1, "main");
  nvtxRangePushA("before CUDA");
  gpu_start();
  nvtxDomainHandle_t domain = nvtxDomainCreateA("library");
  nvtxEventAttributes_t registered = {.version = NVTX_VERSION, .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE};
  nvtxEventAttributes_t plain = registered;
  registered.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
  registered.message.registered = nvtxDomainRegisterStringA(domain, "registered");
  plain.messageType = NVTX_MESSAGE_TYPE_ASCII;
  plain.message.ascii = "attributes";
  nvtxDomainRangePushEx(domain, &registered);
  nvtxRangeId_t id = nvtxRangeStartW(L"wide \u00e9");
  nvtxRangePop();
  nvtxMarkA("mark");
  nvtxRangePushEx(&plain);
  nvtxRangePop();
  nvtxDomainRangePop(nvtxDomainCreateA("library"));
  nvtxRangeEnd(id);
  nvtxRangePop();
  nvtxRangePushA("never closed");
}
