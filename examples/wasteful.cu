// A program that wastes GPU memory in each of ten ways, and its mended twin, which computes the
// same checksum. It made wasteful.bin:
//
//     nvcc -g -O2 -arch=native wasteful.cu -o wasteful
//     gpuscope record --accesses addresses -o wasteful.bin -- ./wasteful
//
// `./wasteful mended` runs the twin.
#include <cstdio>
#include <cstring>
#include <vector>

using Cell = unsigned;

constexpr size_t MIB = (1 << 20) / sizeof(Cell);
constexpr size_t FIELD = 256 * MIB, WEIGHTS = 16 * MIB, SLICE = 20 * MIB, STAGING = 48 * MIB;
constexpr size_t BOUNDARY = 128 * MIB, REPORT = 64 * MIB, LOG = 8 * MIB, TABLE = 8192;
constexpr int STEPS = 4, BLOCKS = 1024, THREADS = 256;

constexpr size_t bytes(size_t cells) { return cells * sizeof(Cell); }

#define EACH(at, cells) \
  for (size_t at = blockIdx.x * THREADS + threadIdx.x; at < (cells); at += BLOCKS * THREADS)

__device__ Cell checksum;

__global__ void fill(Cell* out, size_t cells) { EACH(at, cells) out[at] = at * 2654435761u; }

__global__ void add_up(const Cell* in, size_t cells) {
  Cell sum = 0;
  EACH(at, cells) sum += in[at] >> 3;
  atomicAdd(&checksum, sum);
}

__global__ void prepare(const Cell* staging, Cell* field, Cell* weights, Cell* table) {
  EACH(at, FIELD) field[at] += at;
  EACH(at, WEIGHTS) weights[at] = staging[at] + staging[at + WEIGHTS] + staging[at + 2 * WEIGHTS];
  EACH(at, TABLE) table[at] = at * at;
}

// Seven in eight look-ups go to the table's first 64 entries.
__device__ void advance(Cell* field, const Cell* weights, const Cell* table, Cell* scratch, Cell* residual) {
  EACH(at, FIELD) field[at] += weights[at % WEIGHTS] ^ table[at % 8 ? at % 64 : at / 8 % TABLE];
  EACH(at, SLICE) scratch[at] = at;
  EACH(at, STAGING) residual[at] = at;
}

__global__ void step(Cell* field, const Cell* weights, const Cell* table, Cell* scratch, Cell* residual) {
  advance(field, weights, table, scratch, residual);
}

__global__ void step_cached(Cell* field, const Cell* weights, const Cell* table, Cell* scratch, Cell* residual) {
  __shared__ Cell cached[TABLE];
  for (size_t at = threadIdx.x; at < TABLE; at += THREADS) cached[at] = table[at];
  __syncthreads();
  advance(field, weights, cached, scratch, residual);
}

void wasteful(const Cell* start) {
  Cell *report, *spare, *boundary, *log, *field, *staging, *weights, *table, *scratch, *residual;
  cudaMalloc(&report, bytes(REPORT));      // planted: early-allocation
  cudaMalloc(&spare, bytes(96 * MIB));     // planted: unused-allocation
  cudaMalloc(&boundary, bytes(BOUNDARY));  // planted: temporary-idleness
  fill<<<BLOCKS, THREADS>>>(boundary, BOUNDARY);

  cudaMalloc(&log, bytes(LOG));  // planted: memory-leak
  fill<<<BLOCKS, THREADS>>>(log, LOG);
  add_up<<<BLOCKS, THREADS>>>(log, LOG);

  cudaMalloc(&field, bytes(FIELD));  // planted: dead-write
  cudaMemset(field, 0, bytes(FIELD));
  cudaMemcpy(field, start, bytes(FIELD), cudaMemcpyHostToDevice);

  cudaMalloc(&staging, bytes(STAGING));  // planted: late-free
  fill<<<BLOCKS, THREADS>>>(staging, STAGING);
  cudaMalloc(&weights, bytes(10 * WEIGHTS));  // planted: overallocation
  cudaMalloc(&table, bytes(TABLE));           // planted: uneven-access
  prepare<<<BLOCKS, THREADS>>>(staging, field, weights, table);

  cudaMalloc(&scratch, bytes(STEPS * SLICE));  // planted: sliced-access
  cudaMalloc(&residual, bytes(STAGING));       // planted: redundant-allocation
  for (int done = 0; done < STEPS; done++)
    step<<<BLOCKS, THREADS>>>(field, weights, table, scratch + done * SLICE, residual);
  for (Cell* buffer : {weights, table, scratch, residual}) cudaFree(buffer);
  add_up<<<BLOCKS, THREADS>>>(field, FIELD);
  cudaFree(field);

  add_up<<<BLOCKS, THREADS>>>(boundary, BOUNDARY);
  cudaFree(boundary);
  fill<<<BLOCKS, THREADS>>>(report, REPORT);
  add_up<<<BLOCKS, THREADS>>>(report, REPORT);
  for (Cell* buffer : {report, spare, staging}) cudaFree(buffer);
}

void fill_and_add_up(size_t cells) {
  Cell* buffer;
  cudaMalloc(&buffer, bytes(cells));
  fill<<<BLOCKS, THREADS>>>(buffer, cells);
  add_up<<<BLOCKS, THREADS>>>(buffer, cells);
  cudaFree(buffer);
}

void mended(const Cell* start) {
  Cell *field, *staging, *weights, *table, *scratch;
  fill_and_add_up(LOG);

  cudaMalloc(&field, bytes(FIELD));
  cudaMemcpy(field, start, bytes(FIELD), cudaMemcpyHostToDevice);

  cudaMalloc(&staging, bytes(STAGING));
  fill<<<BLOCKS, THREADS>>>(staging, STAGING);
  cudaMalloc(&weights, bytes(WEIGHTS));
  cudaMalloc(&table, bytes(TABLE));
  prepare<<<BLOCKS, THREADS>>>(staging, field, weights, table);

  cudaMalloc(&scratch, bytes(SLICE));
  for (int done = 0; done < STEPS; done++)
    step_cached<<<BLOCKS, THREADS>>>(field, weights, table, scratch, staging);
  for (Cell* buffer : {weights, table, scratch, staging}) cudaFree(buffer);
  add_up<<<BLOCKS, THREADS>>>(field, FIELD);
  cudaFree(field);

  fill_and_add_up(BOUNDARY);
  fill_and_add_up(REPORT);
}

int main(int count, char** words) {
  const std::vector<Cell> start(FIELD, 7);
  (count > 1 && !std::strcmp(words[1], "mended") ? mended : wasteful)(start.data());
  Cell sum;
  cudaMemcpyFromSymbol(&sum, checksum, sizeof sum);
  if (const cudaError_t error = cudaGetLastError()) return std::puts(cudaGetErrorString(error)), 1;
  std::printf("checksum %08x\n", sum);
}
