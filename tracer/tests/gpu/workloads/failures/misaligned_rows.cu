// A kernel stores 16 bytes at a time into rows of 92 bytes.
#include "check.h"

__global__ void store_row(char *cache, int row, int row_bytes) {
    reinterpret_cast<float4 *>(cache + row * row_bytes)[threadIdx.x] = make_float4(1, 2, 3, 4);
}

int main() {
    char *cache;
    CHECK(cudaMalloc(&cache, 1024 * 92));
    store_row<<<1, 5>>>(cache, 1, 92);
    CHECK(cudaDeviceSynchronize());
}
