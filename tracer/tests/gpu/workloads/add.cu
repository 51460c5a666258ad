// Launches one kernel seven times through a statically linked cudart.
__global__ void add_one(float *values) { values[blockIdx.x * 256 + threadIdx.x]++; }

int main() {
    float *values;
    cudaMalloc(&values, 4096);
    for (int i = 0; i < 7; i++)
        add_one<<<4, 256>>>(values);
    return cudaDeviceSynchronize() != cudaSuccess || cudaGetLastError() != cudaSuccess;
}
