// Answers questions of occupancy with NVIDIA's own calculator. A line in, a line out.
#include <cstdio>

#include <cuda_occupancy.h>

int main() {
    int major, minor, sm_threads, sm_shared, threads, registers, shared, carveout;
    while (scanf("%d %d %d %d %d %d %d %d", &major, &minor, &sm_threads, &sm_shared, &threads,
                 &registers, &shared, &carveout) == 8) {
        cudaOccDeviceProp gpu;
        gpu.computeMajor = major;
        gpu.computeMinor = minor;
        gpu.maxThreadsPerBlock = 1024;
        gpu.maxThreadsPerMultiprocessor = sm_threads;
        gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536;
        gpu.warpSize = 32;
        gpu.numSms = 1;
        gpu.reservedSharedMemPerBlock = major >= 8 ? 1024 : 0;
        gpu.sharedMemPerBlock = 48 << 10;
        gpu.sharedMemPerMultiprocessor = sm_shared;
        gpu.sharedMemPerBlockOptin = sm_shared - gpu.reservedSharedMemPerBlock;
        cudaOccFuncAttributes kernel;
        kernel.maxThreadsPerBlock = 1024;
        kernel.numRegs = registers;
        kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
        kernel.maxDynamicSharedSizeBytes = shared;
        kernel.numBlockBarriers = 1;
        cudaOccDeviceState state;
        state.carveoutConfig = carveout;
        cudaOccResult found;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&found, &gpu, &kernel, &state, threads, shared))
            return 1;
        printf("%d %u\n", found.activeBlocksPerMultiprocessor, found.limitingFactors);
    }
}
