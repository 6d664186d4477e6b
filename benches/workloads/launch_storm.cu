// Empty kernels, launched as fast as the host can: nothing hides a collector's cost.
// Each line on stdin is a number of launches. The reply is the seconds that each took, and the
// process's resident megabytes.
#include <chrono>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <unistd.h>

__global__ void nothing() {}

static double resident_mb() {
  long pages = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> pages >> resident;
  return resident * sysconf(_SC_PAGESIZE) / 1e6;
}

int main() {
  for (long launches; std::cin >> launches;) {
    const auto start = std::chrono::steady_clock::now();
    for (long done = 0; done < launches; done++) nothing<<<1, 1>>>();
    if (cudaDeviceSynchronize() != cudaSuccess) return 1;
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    std::printf("%.6e %.1f\n", spent.count() / launches, resident_mb());
    std::fflush(stdout);
  }
}
