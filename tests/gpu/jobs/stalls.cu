// Four ways to stall a GPU, each followed by its cure. A phase is known by its kernel's name.
#include <chrono>
#include <cstdio>
#include <vector>

#define SPINNER(name)                                   \
  __global__ void name(long cycles) {                   \
    for (long end = clock64() + cycles; clock64() < end;) { \
    }                                                   \
  }
SPINNER(warm)
SPINNER(syncs) SPINNER(syncs_cured)
SPINNER(launches) SPINNER(launches_cured)
SPINNER(host) SPINNER(host_cured)
SPINNER(pageable) SPINNER(pageable_cured)

constexpr long CYCLES_PER_US = 1700;
constexpr size_t BATCH_BYTES = 32 << 20;
cudaStream_t stream;

void launch(void (*kernel)(long), long us) { kernel<<<512, 256, 0, stream>>>(us * CYCLES_PER_US); }

void work(long us) {
  auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(us);
  while (std::chrono::steady_clock::now() < end) {
  }
}

template <class Step>
void phase(int steps, Step step) {
  for (int index = 0; index < steps; index++) step();
  cudaStreamSynchronize(stream);
}

int main() {
  cudaStreamCreate(&stream);
  void *device, *pinned;
  cudaMalloc(&device, BATCH_BYTES);
  cudaMallocHost(&pinned, BATCH_BYTES);
  std::vector<char> plain(BATCH_BYTES, 1);
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  for (int index = 0; index < 100; index++) launch(launches_cured, 3);
  cudaStreamEndCapture(stream, &graph);
  cudaGraphInstantiateWithFlags(&replay, graph, 0);
  phase(100, [] { launch(warm, 1000); });

  phase(100, [] { launch(syncs, 1000), cudaStreamSynchronize(stream), work(600); });
  phase(100, [] { launch(syncs_cured, 1000), work(600); });
  phase(5000, [] { launch(launches, 3), work(15); });
  phase(50, [&] { cudaGraphLaunch(replay, stream); });
  phase(50, [] { launch(host, 1000), work(3000); });
  phase(50, [] { launch(host_cured, 1000), work(750); });
  auto feed = [&](void (*kernel)(long), void *from) {
    phase(30, [&] {
      cudaMemcpyAsync(device, from, BATCH_BYTES, cudaMemcpyHostToDevice, stream);
      for (int index = 0; index < 12; index++) launch(kernel, 500);
    });
  };
  feed(pageable, plain.data());
  feed(pageable_cured, pinned);
  std::printf("%s\n", cudaGetErrorString(cudaGetLastError()));
}
