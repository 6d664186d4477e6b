// Kernels whose accesses are known, one for each way to reach memory. It needs sm_90 or later.
// It prints the addresses of its buffers as JSON. With `hazards`, it instead runs what a
// collector could hang or crash.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#define CHECK(call) \
  if (const int error = (call)) std::fprintf(stderr, "line %d: error %d\n", __LINE__, error), std::exit(1)

constexpr int CELLS = 1 << 16, BYTES = CELLS * sizeof(int), MANY = 5000;
std::string said = "{";

int* buffer(const std::string& name) {
  int* made;
  CHECK(cudaMalloc(&made, BYTES));
  said += "\"" + name + "\": " + std::to_string((size_t)made) + ", ";
  return made;
}

__device__ int place() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ unsigned shared_address(void* pointer) { return __cvta_generic_to_shared(pointer); }

extern "C" {
__global__ void plain(const int* in, int* out, int* untouched, bool touch) {
  out[place()] = in[place()];
  if (touch) *untouched = 1;
}
__global__ void quarter(int* out) { out[CELLS / 4 + 3 + place()] = 1; }
__global__ void atomic(int* sum) { atomicAdd(sum, 1); }
__global__ void indirect(int** targets) { *targets[place()] = 1; }
__global__ void textured(cudaTextureObject_t in, int* out) { *out = tex1Dfetch<int>(in, 0); }

__global__ void async_copy(const int* in) {
  __shared__ __align__(16) int tile[128];
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16; cp.async.wait_all;" ::"r"(
                   shared_address(tile + 4 * place())),
               "l"(in + 4 * place()));
}

// Without a map, it moves 1,024 bytes from `in` to `out`, and adds them to `sum`.
__device__ void stage(const CUtensorMap* map, const int* in, int* out, int* sum) {
  __shared__ __align__(128) int cells[256];
  __shared__ unsigned long long barrier;
  const unsigned tile = shared_address(cells), done = shared_address(&barrier);
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;"
               "mbarrier.arrive.expect_tx.shared.b64 _, [%0], 1024;" ::"r"(done));
  if (map)
    asm volatile("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2}], [%3];" ::"r"(tile), "l"(map), "r"(0), "r"(done));
  else
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], 1024, [%2];" ::"r"(tile), "l"(in), "r"(done));
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], 0;"
               "@!p bra again; }" ::"r"(done) : "memory");
  if (!sum) return void(*out = cells[0]);
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%2], 1024;"
               "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%1], [%2], 1024;"
               "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::"l"(out), "l"(sum), "r"(tile));
}
__global__ void bulk(const int* in, int* out, int* sum) { stage(nullptr, in, out, sum); }
__global__ void mapped(const __grid_constant__ CUtensorMap map, int* out) { stage(&map, nullptr, out, nullptr); }
__global__ void mapped_in_memory(const CUtensorMap* map, int* out) { stage(map, nullptr, out, nullptr); }

__global__ void wait_for(volatile int* flag) { while (!*flag); }
__global__ void raise_flag(volatile int* flag) { *flag = 1; }
}

CUtensorMap map_of(int* tensor) {
  decltype(&cuTensorMapEncodeTiled) encode;
  CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&encode, 12000, 0));
  CUtensorMap map;
  const cuuint64_t size = CELLS, stride = BYTES;
  const cuuint32_t box = 256, step = 1;
  CHECK(encode(&map, CU_TENSOR_MAP_DATA_TYPE_INT32, 1, tensor, &size, &stride, &box, &step, {}, {}, {}, {}));
  return map;
}

void kernels() {
  int *in = buffer("in"), *out = buffer("out"), *untouched = buffer("untouched"), *sum = buffer("sum");
  plain<<<CELLS / 256, 256>>>(in, out, untouched, false);
  for (int times = 0; times < 4; times++) quarter<<<CELLS / 1024, 256>>>(out);
  atomic<<<4, 256>>>(sum);
  async_copy<<<1, 32>>>(in);
  bulk<<<1, 1>>>(in, out, sum);
  const CUtensorMap map = map_of(in);
  mapped<<<1, 1>>>(map, out);
  int* stored = buffer("stored");
  CHECK(cudaMemcpy(stored, &map, sizeof map, cudaMemcpyHostToDevice));
  mapped_in_memory<<<1, 1>>>((CUtensorMap*)stored, out);

  std::vector<int*> many(MANY);
  for (int*& one : many) CHECK(cudaMalloc(&one, 512));
  CHECK(cudaMemcpy(stored, many.data(), MANY * sizeof(int*), cudaMemcpyHostToDevice));
  indirect<<<MANY / 100, 100>>>((int**)stored);

  cudaResourceDesc resource{cudaResourceTypeLinear};
  resource.res.linear = {in, cudaCreateChannelDesc<int>(), BYTES};
  const cudaTextureDesc reading{};
  cudaTextureObject_t texture;
  CHECK(cudaCreateTextureObject(&texture, &resource, &reading, nullptr));
  textured<<<1, 1>>>(texture, out);
  CHECK(cudaDeviceSynchronize());
  CHECK(cudaDestroyTextureObject(texture));
}

void streams() {
  int *first = buffer("first"), *second = buffer("second"), *pooled;
  cudaStream_t blocking, apart;
  cudaEvent_t event;
  CHECK(cudaStreamCreate(&blocking));
  CHECK(cudaStreamCreateWithFlags(&apart, cudaStreamNonBlocking));
  CHECK(cudaEventCreate(&event));
  CHECK(cudaMemsetAsync(first + 4, 0, 400, blocking));
  CHECK(cudaEventRecord(event, blocking));
  CHECK(cudaStreamWaitEvent(apart, event));
  CHECK(cudaMemcpy2DAsync(second, 1024, first, 512, 64, 3, cudaMemcpyDeviceToDevice, apart));
  CHECK(cudaMallocAsync(&pooled, BYTES, apart));
  said += "\"pooled\": " + std::to_string((size_t)pooled) + ", ";
  CHECK(cudaMemcpyAsync(pooled, second, 100, cudaMemcpyDeviceToDevice, apart));
  CHECK(cudaFreeAsync(pooled, apart));

  cudaGraph_t graph;
  cudaGraphExec_t ready;
  CHECK(cudaStreamBeginCapture(apart, cudaStreamCaptureModeGlobal));
  atomic<<<1, 1, 0, apart>>>(first);
  CHECK(cudaStreamEndCapture(apart, &graph));
  CHECK(cudaGraphInstantiate(&ready, graph));
  CHECK(cudaGraphLaunch(ready, apart));
  CHECK(cudaStreamSynchronize(apart));
}

// A kernel waits for one that is launched well after it, and then the device is reset.
void hazards() {
  int *flag = buffer("flag"), *sum = buffer("sum");
  cudaStream_t waiting, raising;
  for (auto* stream : {&waiting, &raising}) CHECK(cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking));
  // Loading a kernel may wait for the device, so each runs once beforehand.
  raise_flag<<<1, 1>>>(flag);
  wait_for<<<1, 1>>>(flag);
  CHECK(cudaMemset(flag, 0, BYTES));
  CHECK(cudaDeviceSynchronize());
  for (int times = 0; times < 5; times++) wait_for<<<1, 1, 0, waiting>>>(flag);
  raise_flag<<<1, 1, 0, raising>>>(flag);
  CHECK(cudaDeviceSynchronize());
  atomic<<<1, 1>>>(sum);
  CHECK(cudaDeviceReset());
  atomic<<<1, 1>>>(buffer("after_reset"));
}

int main(int count, char**) {
  if (count > 1) hazards();
  else kernels(), streams();
  CHECK(cudaGetLastError());
  std::printf("%s\"bytes\": %d}\n", said.c_str(), BYTES);
}
