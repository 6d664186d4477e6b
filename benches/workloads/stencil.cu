// Heat spreading over a square plate, written five ways, each with one bottleneck.
//
//   stencil VERSION [--size 8192] [--steps 200] [--slow PERCENT]
//
//   copies       copies both plates to the GPU and back, from pageable memory, at every step
//   few-blocks   launches 64 blocks, which leave most of the GPU empty
//   rereads      gives a block one row, so that three blocks fetch every cell from L2
//   host-memory  leaves the plates in pinned host memory
//   tiled        gives a block a tile, and is left with the bandwidth of DRAM
//   pipeline     three kernels a step, one of them in place. --slow gives `square` that much more work
//
// It prints a checksum of the plate's bits. The five agree, and --slow does not change it.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#define CHECK(call)                                                       \
  if (cudaError_t error = (call)) {                                       \
    std::fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(error));   \
    std::exit(1);                                                         \
  }
#define EACH(cell, cells) \
  for (long cell = blockIdx.x * (long)blockDim.x + threadIdx.x; cell < (cells); cell += gridDim.x * (long)blockDim.x)

constexpr int TILE_WIDTH = 64, TILE_HEIGHT = 4, ROWS_A_THREAD = 4, THREADS = 256, BLOCKS = 8192;

__host__ __device__ double first_heat(long cell) { return cell * 2654435761u % 1024 / 1024.0; }

// The edge of the plate keeps its heat.
__device__ double next_heat(const double* __restrict__ from, int x, int y, int size) {
  const double* at = from + (long)y * size + x;
  if (x == 0 || y == 0 || x == size - 1 || y == size - 1) return *at;
  return fma(0.2, (at[-1] + at[1]) + (at[-size] + at[size]), 0.2 * *at);
}

__global__ void fill(double* plate, long cells) { EACH(cell, cells) plate[cell] = first_heat(cell); }

__global__ void spread_few_blocks(const double* __restrict__ from, double* __restrict__ to, int size) {
  for (int y = blockIdx.x; y < size; y += gridDim.x)
    for (int x = threadIdx.x; x < size; x += blockDim.x) to[(long)y * size + x] = next_heat(from, x, y, size);
}

__global__ void spread_rows(const double* __restrict__ from, double* __restrict__ to, int size) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y;
  to[(long)y * size + x] = next_heat(from, x, y, size);
}

__global__ void spread_tiles(const double* __restrict__ from, double* __restrict__ to, int size) {
  const int x = blockIdx.x * TILE_WIDTH + threadIdx.x;
  const int top = (blockIdx.y * TILE_HEIGHT + threadIdx.y) * ROWS_A_THREAD;
  double heat[ROWS_A_THREAD];
  for (int row = 0; row < ROWS_A_THREAD; row++) heat[row] = next_heat(from, x, top + row, size);
  for (int row = 0; row < ROWS_A_THREAD; row++) to[(long)(top + row) * size + x] = heat[row];
}

// `again` cells are done a second time, to the same effect.
__global__ void square(const double* __restrict__ from, double* __restrict__ to, long cells, long again) {
  EACH(step, cells + again) {
    const long cell = step < cells ? step : step - cells;
    to[cell] = from[cell] * from[cell];
  }
}

__global__ void blend_in_place(double* plate, const double* __restrict__ other, long cells) {
  EACH(cell, cells) plate[cell] = fma(0.001, other[cell], 0.999 * plate[cell]);
}

__global__ void add_bits(const double* plate, long cells, unsigned long long* sum) {
  unsigned long long mine = 0;
  EACH(cell, cells) mine += __double_as_longlong(plate[cell]) * (2ull * cell + 1);
  for (int lanes = 16; lanes; lanes /= 2) mine += __shfl_down_sync(~0u, mine, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(sum, mine);
}

static int usage() {
  std::fputs("usage: stencil copies|few-blocks|rereads|host-memory|tiled|pipeline "
             "[--size MULTIPLE_OF_128] [--steps N] [--slow PERCENT]\n", stderr);
  return 2;
}

int main(int count, char** words) {
  int size = 8192, steps = 200, slow = 0;
  if (count % 2) return usage();
  for (int at = 2; at < count; at += 2) {
    const std::string flag = words[at];
    int* value = flag == "--size" ? &size : flag == "--steps" ? &steps : flag == "--slow" ? &slow : nullptr;
    if (!value) return usage();
    *value = std::atoi(words[at + 1]);
  }
  const std::string version = words[1];
  const bool copies = version == "copies", on_host = version == "host-memory", pipeline = version == "pipeline";
  const bool few_blocks = version == "few-blocks", rereads = version == "rereads";
  const bool known = copies || on_host || pipeline || few_blocks || rereads || version == "tiled";
  if (!known || size <= 0 || size % 128 || slow < 0 || slow > 100) return usage();

  const long cells = (long)size * size, bytes = cells * sizeof(double);
  double *from, *to;
  unsigned long long *sum, checksum;
  CHECK(cudaMalloc(&sum, sizeof checksum));
  CHECK(cudaMemset(sum, 0, sizeof checksum));
  for (double** plate : {&from, &to}) CHECK(on_host ? cudaMallocHost(plate, bytes) : cudaMalloc(plate, bytes));
  std::vector<double> host_from(copies ? cells : 0), host_to(host_from.size());
  for (size_t cell = 0; cell < host_from.size(); cell++) host_from[cell] = first_heat(cell);
  if (!copies) fill<<<BLOCKS, THREADS>>>(from, cells);

  const dim3 tiles(size / TILE_WIDTH, size / TILE_HEIGHT / ROWS_A_THREAD), tile(TILE_WIDTH, TILE_HEIGHT);
  for (int step = 0; step < steps; step++) {
    if (copies) {
      CHECK(cudaMemcpy(from, host_from.data(), bytes, cudaMemcpyHostToDevice));
      CHECK(cudaMemcpy(to, host_to.data(), bytes, cudaMemcpyHostToDevice));
    }
    if (few_blocks) spread_few_blocks<<<64, 128>>>(from, to, size);
    else if (rereads) spread_rows<<<dim3(size / 128, size), 128>>>(from, to, size);
    else spread_tiles<<<tiles, tile>>>(from, to, size);
    if (copies) {
      CHECK(cudaMemcpy(host_from.data(), from, bytes, cudaMemcpyDeviceToHost));
      CHECK(cudaMemcpy(host_to.data(), to, bytes, cudaMemcpyDeviceToHost));
      std::swap(host_from, host_to);
    }
    if (pipeline) {
      square<<<BLOCKS, THREADS>>>(to, from, cells, cells * slow / 100);
      blend_in_place<<<BLOCKS, THREADS>>>(to, from, cells);
    }
    std::swap(from, to);
  }
  add_bits<<<BLOCKS, THREADS>>>(from, cells, sum);
  CHECK(cudaGetLastError());
  CHECK(cudaMemcpy(&checksum, sum, sizeof checksum, cudaMemcpyDeviceToHost));
  std::printf("checksum %016llx\n", checksum);
  for (double* plate : {from, to}) CHECK(on_host ? cudaFreeHost(plate) : cudaFree(plate));
  CHECK(cudaFree(sum));
}
