"""Captures a model into a CUDA graph, replays it, and prints the kernels that torch.profiler saw as JSON."""

import torch
from profiled import print_kernels
from torch.profiler import ProfilerActivity, profile

with profile(activities=[ProfilerActivity.CUDA]) as profiler, torch.no_grad():
    model = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True).cuda().eval()
    tokens, side, graph = torch.randn(2, 32, 256, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    model(tokens)
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            tokens.tanh()
        model(tokens)
        torch.cuda.current_stream().wait_stream(side)
    for _ in range(9):
        graph.replay()
    torch.cuda.synchronize()
print_kernels(profiler)
