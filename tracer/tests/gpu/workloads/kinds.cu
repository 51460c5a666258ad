// Allocates, copies and launches in each way that the runtime offers, then resets the device.
__global__ void idle() {}

alignas(4096) static char pageable[4096], registered[8192];

int main() {
    char *plain, *pitched, *managed, *pinned, *pooled;
    size_t pitch;
    cudaArray_t array;
    cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
    cudaMalloc(&plain, 4096);
    cudaMallocPitch(&pitched, &pitch, 100, 3);
    cudaMallocArray(&array, &format, 64, 16);
    cudaMallocManaged(&managed, 300);
    cudaMallocHost(&pinned, 2048);
    cudaHostRegister(registered, sizeof registered, 0);
    cudaMallocAsync(&pooled, 1000, 0);

    cudaMemcpy(plain, pageable, 1000, cudaMemcpyHostToDevice);
    cudaMemcpyAsync(plain + 8, pinned + 8, 200, cudaMemcpyDefault);
    cudaMemcpy2D(pitched, pitch, pageable, 10, 10, 3, cudaMemcpyHostToDevice);
    cudaMemcpy(registered, plain, 400, cudaMemcpyDeviceToHost);
    cudaMemcpy(pooled, plain, 64, cudaMemcpyDeviceToDevice);
    cudaMemset(plain, 0, 50);

    idle<<<1, 32>>>();
    cudaLaunchCooperativeKernel((void *)idle, 2, 32, nullptr);
    cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {2, 1, 1};
    cudaLaunchConfig_t config = {4, 32, 0, cudaStreamPerThread, &cluster, 1};
    cudaLaunchKernelEx(&config, idle);

    cudaFreeAsync(pooled, 0);
    bool failed = cudaDeviceSynchronize() || cudaGetLastError();
    return cudaDeviceReset() || failed;
}
