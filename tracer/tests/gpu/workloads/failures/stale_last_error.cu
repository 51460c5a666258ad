// An error that the program ignores stays pending, and Thrust throws it as its own.
#include <cstdio>
#include <thrust/device_vector.h>
#include <thrust/reduce.h>

int main() {
    thrust::device_vector<int> values(1000, 1);
    cudaDeviceProp properties;
    cudaGetDeviceProperties(&properties, 100);
    printf("sum = %d\n", thrust::reduce(values.begin(), values.end()));
}
