// Launches many shapes, and prints for each the blocks that CUDA says an SM can hold.
#include <cstdio>
#include <initializer_list>

// It wants more registers than it may have, so it takes all that it may.
template <int REGISTERS, int STATIC_BYTES>
__global__ void __maxnreg__(REGISTERS) shaped(float* cells, int rounds) {
  __shared__ char fixed[STATIC_BYTES ? STATIC_BYTES : 1];
  float held[REGISTERS];
  if (!rounds) return;
#pragma unroll
  for (int at = 0; at < REGISTERS; at++) held[at] = cells[at];
  if (STATIC_BYTES) fixed[threadIdx.x] = rounds;
  while (rounds--) {
    __syncthreads();
#pragma unroll
    for (int at = 0; at < REGISTERS; at++) held[at] = fmaf(held[at], held[(at + 1) % REGISTERS], 1);
  }
#pragma unroll
  for (int at = 0; at < REGISTERS; at++) cells[at] = held[at] + (STATIC_BYTES ? fixed[at] : 0);
}

// The grid's width numbers the launches.
static int launches;

static void sweep(void (*kernel)(float*, int), int carveout_pct) {
  cudaFuncAttributes about;
  int most;
  cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
  cudaFuncGetAttributes(&about, kernel);
  most -= about.sharedSizeBytes;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most);
  cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, carveout_pct);
  for (int threads : {1, 32, 33, 64, 96, 100, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1000, 1024})
    for (int bytes : {0, 1, 1000, 6272, 6273, 10000, 16384, 28160, 28161, 49152, 76800, 115712, 115713, most}) {
      int blocks;
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, bytes);
      if (threads > about.maxThreadsPerBlock || bytes > most) continue;
      kernel<<<++launches, threads, bytes>>>(nullptr, 0);
      std::printf("%d,%d\n", launches, blocks);
    }
}

int main() {
  std::puts("grid_x,blocks_per_sm");
  for (auto kernel : {shaped<24, 0>, shaped<32, 0>, shaped<33, 0>, shaped<40, 4100>, shaped<56, 0>, shaped<65, 0>,
                      shaped<72, 20000>, shaped<96, 0>, shaped<128, 0>, shaped<168, 0>, shaped<255, 0>})
    sweep(kernel, cudaSharedmemCarveoutDefault);
  for (int carveout_pct : {0, 10, 25, 50, 75, 100}) sweep(shaped<32, 0>, carveout_pct), sweep(shaped<40, 4100>, carveout_pct);
  for (auto preference : {cudaFuncCachePreferL1, cudaFuncCachePreferEqual, cudaFuncCachePreferShared}) {
    cudaFuncSetCacheConfig(shaped<56, 0>, preference);
    sweep(shaped<56, 0>, cudaSharedmemCarveoutDefault);
  }
  return cudaDeviceSynchronize() != cudaSuccess || cudaGetLastError() != cudaSuccess;
}
