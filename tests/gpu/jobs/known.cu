// A program whose launches, copies and allocations test_recording.py knows by heart.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <csignal>
#include <cstring>
#include <nvtx3/nvToolsExt.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CHECK(call) if (cudaError_t error = call) std::printf("%s: %d\n", #call, error), std::exit(1)
const size_t MIB = 1 << 20;

__device__ int never_allocated[1000];
__global__ void fill(float *data) { data[threadIdx.x] = never_allocated[0]; }
template <int N> __global__ void scale(float *data) { data[threadIdx.x] *= N; }
__global__ void in_graph(float *data) { data[threadIdx.x] += 1; }
__global__ void cooperative() {}
__global__ void spin(long long cycles) { for (long long start = clock64(); clock64() - start < cycles;); }

extern "C" int run() {
  float *first, *second, *third, *pooled, *pinned;
  cudaStream_t stream;
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaMalloc(&first, 64 * MIB));
  CHECK(cudaMalloc(&second, 32 * MIB + 1));
  CHECK(cudaMallocHost(&pinned, 8 * MIB));
  CHECK(cudaFree(second));
  CHECK(cudaMalloc(&third, 100 * MIB + 3));
  CHECK(cudaMallocAsync(&pooled, 5 * MIB, stream));
  nvtxNameOsThreadA(getpid(), "main");
  nvtxRangePushA("work");
  for (int i = 0; i < 1000; i++) fill<<<dim3(2, 3, 4), 128, 256>>>(first);
  for (int i = 0; i < 70; i++) scale<2><<<1, 32, 0, stream>>>(first);
  CHECK(cudaLaunchCooperativeKernel((void *)cooperative, 1, 32, nullptr, 0, stream));
  nvtxRangePop();

  cudaGraph_t graph;
  cudaGraphExec_t runnable;
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (int i = 0; i < 3; i++) in_graph<<<1, 32, 0, stream>>>(first);
  CHECK(cudaStreamEndCapture(stream, &graph));
  CHECK(cudaGraphInstantiate(&runnable, graph));
  for (int i = 0; i < 5; i++) CHECK(cudaGraphLaunch(runnable, stream));

  cudaStream_t other;
  CHECK(cudaStreamCreate(&other));
  for (auto each : {stream, other, stream, other}) spin<<<1, 1, 0, each>>>(20000000);

  static char pageable[4096];
  CHECK(cudaMemcpy(first, pinned, MIB, cudaMemcpyHostToDevice));
  CHECK(cudaMemcpy(pageable, first, sizeof pageable, cudaMemcpyDeviceToHost));
  CHECK(cudaMemcpy(third, first, 2 * MIB, cudaMemcpyDeviceToDevice));
  CHECK(cudaMemset(third, 0, 3 * MIB));
  CHECK(cudaFreeAsync(pooled, stream));
  CHECK(cudaDeviceSynchronize());
  CHECK(cudaFree(third));
  CHECK(cudaFreeHost(pinned));
  return 0;
}

// Keeps the GPU's queue full of kernels of about 10 ms, then dies of a signal.
static void die_busy(int signal) {
  using clock = std::chrono::system_clock;
  CHECK(cudaFree(nullptr));
  cudaEvent_t behind[50];
  for (auto &event : behind) CHECK(cudaEventCreate(&event));
  const auto end = clock::now() + std::chrono::seconds(6);
  for (int i = 0; clock::now() < end; i++) {
    CHECK(cudaEventSynchronize(behind[i % 50]));
    spin<<<1, 1>>>(20000000);
    CHECK(cudaEventRecord(behind[i % 50]));
  }
  std::printf("%lld\n", (long long)clock::now().time_since_epoch().count());
  std::fflush(stdout);
  std::signal(signal, SIG_DFL);
  // As if from outside: the collector hears of `raise` and `kill` beforehand.
  syscall(SYS_kill, getpid(), signal);
}

int main(int count, char **arguments) {
  if (count > 1) die_busy(std::atoi(arguments[1]));
  return run();
}
