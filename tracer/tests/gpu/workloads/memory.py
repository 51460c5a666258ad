"""Trains a small model, and prints what PyTorch's allocator holds. With --leak, it keeps each step's output."""

import json
import os
import sys
import time

import torch

model = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 2048)).cuda()
optimiser, kept = torch.optim.Adam(model.parameters()), []
for step in range(200):
    output = model(torch.randn(1024, 2048, device="cuda"))
    output.square().mean().backward()
    optimiser.step()
    optimiser.zero_grad()
    if "--leak" in sys.argv:
        kept.append(output.detach())
    elif step == 100:
        torch.cuda.empty_cache()
torch.cuda.synchronize()
time.sleep(1.5)
is_native = torch.cuda.get_allocator_backend() == "native"
segments = [segment["address"] for segment in torch.cuda.memory_snapshot()] if is_native else []
figures = {"reserved": torch.cuda.memory_reserved(), "allocated": torch.cuda.memory_allocated(), "segments": segments}
print(json.dumps(figures), flush=True)
# Without the clean-up, so that the recording ends in this state.
os._exit(0)
