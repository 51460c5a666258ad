"""Trains a ResNet for a few steps, and prints the kernels that torch.profiler saw as JSON.

With --wait it warms up first, says "ready", and waits for a line, so that gputrace attaches late.
"""

import sys

import torch
import torchvision
from profiled import print_kernels
from torch.profiler import ProfilerActivity, profile


def train(steps: int) -> None:
    model = torchvision.models.resnet18().cuda()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images, labels = torch.randn(16, 3, 224, 224, device="cuda"), torch.randint(1000, (16,), device="cuda")
    for _ in range(steps):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
    torch.cuda.synchronize()


if "--wait" in sys.argv:
    train(2)
    print("ready", flush=True)
    sys.stdin.readline()
with profile(activities=[ProfilerActivity.CUDA]) as profiler:
    train(5)
print_kernels(profiler)
