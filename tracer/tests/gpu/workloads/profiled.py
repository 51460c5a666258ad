"""Shared by the PyTorch workloads."""

import collections
import json

import torch


def print_kernels(profiler: torch.profiler.profile) -> None:
    on_gpu = (event.name for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    print(json.dumps(collections.Counter(name for name in on_gpu if not name.lower().startswith(("memcpy", "memset")))))
