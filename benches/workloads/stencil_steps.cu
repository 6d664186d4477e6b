// The pipeline of stencil.cu, on request. Each line on stdin is a number of steps, and the reply
// is the seconds that each took.
#include <chrono>
#include <iostream>

#pragma nv_diag_suppress implicit_return_from_non_void_function
#pragma GCC diagnostic ignored "-Wreturn-type"
#define main whole_run
#include "stencil.cu"
#undef main

int main() {
  const int size = 8192;
  const long cells = (long)size * size;
  double *from, *to;
  for (double** plate : {&from, &to}) CHECK(cudaMalloc(plate, cells * sizeof(double)));
  fill<<<BLOCKS, THREADS>>>(from, cells);
  const dim3 tiles(size / TILE_WIDTH, size / TILE_HEIGHT / ROWS_A_THREAD), tile(TILE_WIDTH, TILE_HEIGHT);
  for (long steps; std::cin >> steps;) {
    const auto start = std::chrono::steady_clock::now();
    for (long done = 0; done < steps; done++, std::swap(from, to)) {
      spread_tiles<<<tiles, tile>>>(from, to, size);
      square<<<BLOCKS, THREADS>>>(to, from, cells, 0);
      blend_in_place<<<BLOCKS, THREADS>>>(to, from, cells);
    }
    CHECK(cudaDeviceSynchronize());
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    std::cout << spent.count() / steps << std::endl;
  }
}
