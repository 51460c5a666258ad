"""Runs a small model under torch.compile, which starts compiler processes and loads their output."""

import torch

model = torch.compile(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64)).cuda())
for _ in range(3):
    model(torch.randn(8, 64, device="cuda")).sum().backward()
torch.cuda.synchronize()
