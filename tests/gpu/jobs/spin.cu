// Short kernels, then one that spins for ten seconds with more queued behind it.
//     spin PREFIX QUEUED [graph]
#include <cstdio>
#include <cstdlib>
#include <string>
#include <unistd.h>

__device__ void wait_ns(unsigned long long ns) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < ns);
}

__global__ void before() { wait_ns(20000); }
__global__ void spin(unsigned long long ns) { wait_ns(ns); }
__global__ void after() {}

int main(int count, char **arguments) {
  const std::string prefix = arguments[1];
  // A kernel's first launch loads its code, which may wait for the GPU.
  before<<<1, 1>>>(), spin<<<1, 1>>>(0), after<<<1, 1>>>();
  cudaDeviceSynchronize();
  fclose(fopen((prefix + ".ready").c_str(), "w"));
  alarm(120);
  while (access((prefix + ".go").c_str(), F_OK)) usleep(20000);
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  if (count > 3) cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  for (int n = 0; n < 50; n++) before<<<1, 1, 0, stream>>>();
  spin<<<1, 1, 0, stream>>>(10000000000);
  if (count > 3) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiate(&executable, graph, 0);
    cudaGraphLaunch(executable, stream);
  }
  fclose(fopen((prefix + ".stopped").c_str(), "w"));
  for (int n = 0; n < atoi(arguments[2]); n++) after<<<1, 1, 0, stream>>>();
  return cudaDeviceSynchronize(); // wait
}
