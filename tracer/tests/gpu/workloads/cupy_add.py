"""Launches one CuPy kernel seven times."""

import cupy

add_one = cupy.RawKernel(
    'extern "C" __global__ void add_one(float *v) { v[blockIdx.x * 256 + threadIdx.x]++; }', "add_one"
)
values = cupy.zeros(1024, dtype=cupy.float32)
for _ in range(7):
    add_one((4,), (256,), (values,))
assert float(values.sum()) == 7 * 1024
