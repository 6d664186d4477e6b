// Carves two blocks from one allocation, and reports them through gpuscope.h.
#include <gpuscope.h>

static char* reserve(size_t size) {
  char* segment = nullptr;
  cudaMalloc(&segment, size);  // segment
  return segment;
}

int main() {
  char* segment = reserve(8 << 20);
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  gpuscope_pool_alloc("arena", 0, segment, 4096, 4000, stream);  // block
  gpuscope_pool_alloc("arena", 0, segment + 4096, 1 << 20, 1 << 20, nullptr);
  gpuscope_pool_free("arena", 0, segment);
  gpuscope_pool_free("arena", 0, segment + 4096);
  return cudaFree(segment);
}
