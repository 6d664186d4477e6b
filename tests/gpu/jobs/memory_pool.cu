// A pool with bins of powers of two, used by the modules of a few events.
// After each module and event it prints its own counters, as a line of JSON.

#include <cuda_runtime.h>
#include <gpuscope.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <map>
#include <random>
#include <thread>
#include <vector>

struct Block {
  void *address;
  long long size, requested;
};

// It reports no segments, so gpuscope has to find them among the driver's allocations.
struct Pool {
  static constexpr long long kCacheLimit = 96 << 20;
  std::multimap<long long, void *> cache;
  long long live = 0, requested = 0, free = 0;

  Block take(long long wanted) {
    Block block{nullptr, 256, wanted};
    while (block.size < wanted) block.size *= 2;
    if (auto found = cache.find(block.size); found != cache.end()) {
      block.address = found->second;
      cache.erase(found);
      free -= block.size;
    } else if (cudaMalloc(&block.address, block.size) != cudaSuccess) {
      exit(1);
    }
    live += block.size, requested += wanted;
    gpuscope_pool_alloc("bins", 0, block.address, block.size, wanted, nullptr);
    return block;
  }

  void give(Block block) {
    gpuscope_pool_free("bins", 0, block.address);
    live -= block.size, requested -= block.requested;
    if (free + block.size > kCacheLimit) {
      cudaFree(block.address);
    } else {
      cache.emplace(block.size, block.address);
      free += block.size;
    }
  }
} pool;

struct Range {
  const char *name;
  long long entry = pool.live, peak = pool.live;

  explicit Range(const char *name) : name(name) { nvtxRangePushA(name); }

  ~Range() {
    nvtxRangePop();
    size_t spare, total;
    cudaMemGetInfo(&spare, &total);
    printf("{\"name\": \"%s\", \"allocated_bytes\": %lld, \"requested_bytes\": %lld, "
           "\"free_bytes\": %lld, \"reserved_bytes\": %lld, \"change_bytes\": %lld, "
           "\"peak_allocated_bytes\": %lld, \"used\": %zu, \"total\": %zu}\n",
           name, pool.live, pool.requested, pool.free, pool.live + pool.free, pool.live - entry,
           peak, total - spare, total);
  }
};

__global__ void fill(char *bytes) { bytes[threadIdx.x] = 1; }

int main() {
  void *outside;
  cudaMalloc(&outside, 50 << 20);
  std::mt19937 random(1);
  for (int number = 0; number < 20; number++) {
    Range event("event");
    std::vector<Block> products;
    for (const char *name : {"unpack", "cluster", "track", "vertex"}) {
      Range module(name);
      std::vector<Block> scratch;
      for (int count = 0; count < 6; count++) {
        Block block = pool.take(1 + random() % (1LL << (8 + random() % 19)));
        fill<<<1, 256>>>(static_cast<char *>(block.address));
        (count % 3 ? scratch : products).push_back(block);
        module.peak = std::max(module.peak, pool.live);
      }
      event.peak = std::max(event.peak, module.peak);
      cudaDeviceSynchronize();
      for (Block block : scratch) pool.give(block);
    }
    for (Block block : products) pool.give(block);
    // Long enough, over all events, for the device's used memory to be read several times.
    std::this_thread::sleep_for(std::chrono::milliseconds(60));
  }
  cudaFree(outside);
}
