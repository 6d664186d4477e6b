// What looks like wasted memory and is not. Nothing here may give a finding, but for the buffers
// of `in_order`, where an event puts the work of `side_by_side` in sequence.
#include <cstdio>
#include <vector>

constexpr size_t MIB = 1 << 20;

__global__ void add(const char* in, char* out, size_t size) {
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < size; at += gridDim.x * blockDim.x)
    out[at] += in[at];
}

void run(const char* in, char* out, size_t size, cudaStream_t stream = nullptr) {
  add<<<128, 256, 0, stream>>>(in, out, size);
}

// Each trap is smaller than the next, so that none could reuse an earlier one's buffers.
void upload_then_download(char* host, size_t size) {
  char* buffer;
  cudaMalloc(&buffer, size);
  for (int times = 0; times < 2; times++) {
    cudaMemcpy(buffer, host, size, cudaMemcpyHostToDevice);
    cudaMemcpy(host, buffer, size, cudaMemcpyDeviceToHost);
  }
  cudaFree(buffer);
}

void two_halves(char* host, size_t size) {
  char* buffer;
  cudaMalloc(&buffer, size);
  cudaMemset(buffer, 0, size / 2);
  cudaMemcpy(buffer + size / 2, host, size / 2, cudaMemcpyHostToDevice);
  run(buffer, buffer, size);
  cudaFree(buffer);
}

void two_buffers_of_one_kernel(size_t size) {
  char *in, *out;
  cudaMalloc(&in, size);
  cudaMalloc(&out, size);
  run(in, out, size);
  cudaFree(in);
  cudaFree(out);
}

// The launches of the two streams take turns, so by the clock each buffer is early, late or idle.
void side_by_side(size_t size, unsigned flags) {
  char *first, *second;
  cudaStream_t one, other;
  cudaStreamCreateWithFlags(&one, flags);
  cudaStreamCreateWithFlags(&other, flags);
  cudaMalloc(&first, size);
  cudaMalloc(&second, size);
  for (int turn = 0; turn < 12; turn++) {
    char* buffer = turn / 3 % 2 ? second : first;
    run(buffer, buffer, size, buffer == first ? one : other);
  }
  cudaDeviceSynchronize();
  cudaFree(first);
  cudaFree(second);
}

void in_order(size_t size) {
  char *first, *second;
  cudaStream_t one, other;
  cudaEvent_t done;
  cudaStreamCreateWithFlags(&one, cudaStreamNonBlocking);
  cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking);
  cudaEventCreate(&done);
  cudaMalloc(&first, size);   // planted: late-free
  cudaMalloc(&second, size);  // planted: early-allocation redundant-allocation
  run(first, first, size, one);
  cudaEventRecord(done, one);
  cudaStreamWaitEvent(other, done);
  run(second, second, size, other);
  cudaDeviceSynchronize();
  cudaFree(first);
  cudaFree(second);
}

int main() {
  std::vector<char> host(2 * MIB);
  upload_then_download(host.data(), MIB);
  two_halves(host.data(), 2 * MIB);
  two_buffers_of_one_kernel(3 * MIB);
  side_by_side(4 * MIB, cudaStreamNonBlocking);
  side_by_side(5 * MIB, cudaStreamDefault);
  in_order(6 * MIB);
  if (const cudaError_t error = cudaGetLastError()) return std::puts(cudaGetErrorString(error)), 1;
}
