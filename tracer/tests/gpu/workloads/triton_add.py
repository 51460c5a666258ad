"""Launches one Triton kernel seven times."""

import torch
import triton
import triton.language as tl


@triton.jit
def add_one(values: tl.tensor, block: tl.constexpr) -> None:
    at = values + tl.program_id(0) * block + tl.arange(0, block)
    tl.store(at, tl.load(at) + 1)


values = torch.zeros(1024, device="cuda")
for _ in range(7):
    add_one[(4,)](values, 256)
assert values.sum().item() == 7 * 1024
