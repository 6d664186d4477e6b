// A loop that stalls in a sleep and in a computation. A comment marks each line to be blamed.
#include <unistd.h>

#include <cstdio>

__global__ void work(long cycles) {
  for (long start = clock64(); clock64() - start < cycles;) {}
}

__attribute__((noinline)) int wait_for_input() {
  return usleep(20000) + 1;  // sleep
}

__attribute__((noinline)) double prepare(double x) {
  for (int i = 0; i < 4000000; i++) x = x * 0.999 + 1;  // compute
  return x;
}

int main() {
  double sum = 0;
  for (int step = 0; step < 60; step++) {
    work<<<1, 1>>>(10000000);
    cudaDeviceSynchronize();
    sum += wait_for_input();
    sum += prepare(sum);
  }
  printf("%f\n", sum);
  return cudaGetLastError();
}
