// A loop of five unlike kernels and a copy: repeated STEPS [slow]
// With `slow`, `smooth` has a tenth more to do.
#include <cstdlib>
#include <initializer_list>

constexpr int THREADS = 256, CELLS = 1 << 25, BODIES = 1 << 20;

__device__ int thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void triad(float *a, const float *b) { a[thread()] = 0.5f * a[thread()] + b[thread()]; }

__global__ void smooth(float *to, const float *from) {
  const int at = thread() + 1;
  to[at] = (from[at - 1] + from[at] + from[at + 1]) / 3;
}

__global__ void orbit(float *bodies) {
  float x = bodies[thread()];
  for (int turn = 0; turn < 2000; turn++) x = __sinf(x) + 0.1f;
  bodies[thread()] = x;
}

__global__ void scatter(float *bins, const float *from) {
  atomicAdd(bins + thread() * 2654435761u % CELLS, from[thread()]);
}

__global__ void tick(float *clock) { *clock += 1; }

int main(int count, char **arguments) {
  const int smoothed = CELLS / 2 * (count > 2 ? 1.1 : 1.0);
  float *a, *b, *bodies, clock;
  for (float **array : {&a, &b, &bodies}) {
    cudaMalloc(array, CELLS * sizeof(float));
    cudaMemset(*array, 0, CELLS * sizeof(float));
  }
  for (int step = 0; step < std::atoi(arguments[1]); step++) {
    triad<<<CELLS / THREADS, THREADS>>>(a, b);
    smooth<<<smoothed / THREADS, THREADS>>>(b, a);
    orbit<<<BODIES / THREADS, THREADS>>>(bodies);
    scatter<<<4 * BODIES / THREADS, THREADS>>>(a, bodies);
    tick<<<1, 1>>>(bodies);
    cudaMemcpy(&clock, bodies, sizeof clock, cudaMemcpyDeviceToHost);
  }
  return cudaDeviceSynchronize();
}
