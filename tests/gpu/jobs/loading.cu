// One thread marks steps, while another loads and launches kernels as a starting job does.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cuda.h>
#include <nvtx3/nvToolsExt.h>
#include <thread>

static const char PTX[] = ".version 7.0\n.target sm_50\n.address_size 64\n.entry nothing() { ret; }";

__global__ void nothing() {}

int main() {
  using namespace std::chrono;
  std::atomic<long> loads{0};
  std::atomic<bool> done{false};
  std::thread loader([&] {
    for (; !done; loads++) {
      for (int count = 0; count < 20; count++) nothing<<<1, 1>>>();
      CUmodule module;
      if (cuModuleLoadData(&module, PTX) || cuModuleUnload(module)) std::abort();
    }
  });
  for (const auto start = steady_clock::now(); steady_clock::now() - start < seconds(8);) {
    nvtxRangePushA("step");
    std::this_thread::sleep_for(microseconds(200));
    nvtxRangePop();
  }
  done = true;
  loader.join();
  std::printf("{\"loads\": %ld}\n", loads.load());
  return cudaDeviceSynchronize();
}
