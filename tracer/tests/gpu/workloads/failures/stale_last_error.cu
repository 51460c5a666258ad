// An error that the program ignores stays pending, and Thrust throws it as its own.
#include <cstdio>
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <vector>

int main() {
    std::vector<int> ones(1000, 1);
    thrust::device_vector<int> values(ones.begin(), ones.end());
    cudaDeviceProp properties;
    cudaGetDeviceProperties(&properties, 100);
    printf("sum = %d\n", thrust::reduce(values.begin(), values.end()));
}
