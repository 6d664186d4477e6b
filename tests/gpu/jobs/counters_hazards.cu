// Kernels that a profiler could break, by running them twice or one at a time. It prints what they made.
//
//   counters_hazards          in place, host memory, a cooperative grid, threads and a captured graph
//   counters_hazards host     a kernel that waits for the host
//   counters_hazards kernel   a kernel that waits for one that is launched after it
#include <cooperative_groups.h>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

constexpr int CELLS = 1 << 20, THREADS = 256, BLOCKS = CELLS / THREADS, ROUNDS = 12;
constexpr unsigned long long PATIENCE_NS = 15e9;

__device__ void step(unsigned* cells) {
  unsigned& cell = cells[blockIdx.x * THREADS + threadIdx.x];
  cell = cell * 3 + 1;
}
__global__ void in_place(unsigned* cells) { step(cells); }
__global__ void on_host(unsigned* cells) { step(cells); }
__global__ void captured(unsigned* cells) { step(cells); }
__global__ void ncclLookalike(unsigned* cells) { step(cells); }
template <int THREAD> __global__ void threaded(unsigned* cells) { step(cells); }

__global__ void cooperative(unsigned* cells) {
  atomicAdd(cells, 1);
  cooperative_groups::this_grid().sync();
  if (blockIdx.x == 0 && threadIdx.x == 0) cells[1] += cells[0];
}

__device__ unsigned long long now_ns() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(time));
  return time;
}

// It gives up in the end, so that a test of it cannot hang.
__global__ void consumer(volatile unsigned* flag) {
  for (const auto start = now_ns(); flag[0] == 0 && now_ns() - start < PATIENCE_NS;) {}
  flag[1] = flag[0];
}
__global__ void producer(volatile unsigned* flag) { flag[0] = 1; }

static unsigned* zeros(bool pinned = false) {
  unsigned* cells;
  pinned ? cudaMallocHost(&cells, CELLS * 4) : cudaMalloc(&cells, CELLS * 4);
  cudaMemset(cells, 0, CELLS * 4);
  cudaDeviceSynchronize();
  return cells;
}

static cudaStream_t stream() {
  cudaStream_t made;
  cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking);
  return made;
}

static void print(const char* name, const unsigned* cells) {
  unsigned first[2];
  cudaDeviceSynchronize();
  cudaMemcpy(first, cells, sizeof first, cudaMemcpyDefault);
  std::printf("%s %u %u\n", name, first[0], first[1]);
}

template <int THREAD> static void launch_from_thread(unsigned* cells) {
  const auto own = stream();
  for (int round = 0; round < 200; round++) threaded<THREAD><<<BLOCKS >> THREAD, THREADS, 0, own>>>(cells);
}

static void hand_over(bool from_host) {
  unsigned* flag = zeros(true);
  const auto first = stream(), second = stream();
  cudaFuncAttributes loaded;  // Loading a kernel on first use would wait for the other.
  cudaFuncGetAttributes(&loaded, producer);
  consumer<<<1, 1, 0, first>>>(flag);
  if (from_host) *(volatile unsigned*)flag = 1;
  else producer<<<1, 1, 0, second>>>(flag);
  print("handed_over", flag);
}

static void harmless() {
  unsigned *device = zeros(), *host = zeros(true), *together = zeros(), *graphed = zeros();
  int sms, each;
  cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, cooperative, THREADS, 0);
  void* arguments[] = {&together};
  for (int round = 0; round < ROUNDS; round++) {
    in_place<<<BLOCKS, THREADS>>>(device);
    on_host<<<BLOCKS, THREADS>>>(host);
    ncclLookalike<<<BLOCKS, THREADS>>>(device);
    cudaLaunchCooperativeKernel((void*)cooperative, sms * each, THREADS, arguments);
  }
  print("in_place", device), print("on_host", host), print("cooperative", together);

  std::vector<unsigned*> cells{zeros(), zeros(), zeros()};
  std::thread threads[] = {std::thread(launch_from_thread<0>, cells[0]), std::thread(launch_from_thread<1>, cells[1]),
                           std::thread(launch_from_thread<2>, cells[2])};
  for (auto& thread : threads) thread.join();
  for (auto* each : cells) print("threaded", each);

  const auto capturing = stream();
  cudaGraph_t graph;
  cudaGraphExec_t runnable;
  cudaStreamBeginCapture(capturing, cudaStreamCaptureModeGlobal);
  for (int round = 0; round < 3; round++) captured<<<BLOCKS, THREADS, 0, capturing>>>(graphed);
  cudaStreamEndCapture(capturing, &graph);
  cudaGraphInstantiate(&runnable, graph);
  for (int round = 0; round < 2; round++) cudaGraphLaunch(runnable, capturing);
  for (int round = 0; round < ROUNDS; round++) captured<<<BLOCKS, THREADS, 0, capturing>>>(graphed);
  print("captured", graphed);
}

int main(int count, char** words) {
  count > 1 ? hand_over(words[1] == std::string("host")) : harmless();
  return cudaGetLastError() != cudaSuccess;
}
