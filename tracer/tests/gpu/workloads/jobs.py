"""Jobs whose GPU time is measured: `jobs.py NAME`.

The job warms up and prints its pid. It then answers each line on stdin with what it did, as JSON. `run SECONDS` and
`steps COUNT` take steps between the driver's profiler start and stop. `profile SECONDS` takes them under the
framework's own profiler, and adds what that saw. `operators SECONDS` does so for PyTorch's operators.
"""

import collections
import ctypes
import glob
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

Step = Callable[[], object]
# A kernel, copy or memset: its name, and its start and duration in nanoseconds.
Activity = tuple[str, float, float]

if sys.argv[1] == "jax":
    import jax
    import jax.numpy as jnp
else:
    import torch


def training(model: "torch.nn.Module", batch: "torch.Tensor", reads_loss: bool = True) -> Step:
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step() -> None:
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch).float().square().mean()
        loss.backward()
        optimiser.step()
        if reads_loss:
            loss.item()

    return step


def resnet() -> Step:
    import torchvision

    return training(torchvision.models.resnet18().cuda(), torch.randn(128, 3, 224, 224, device="cuda"))


def encoder(width: int, layers: int) -> "torch.nn.Module":
    blocks = (torch.nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(layers))
    return torch.nn.Sequential(*blocks).cuda()


def transformer() -> Step:
    return training(encoder(1024, 6), torch.randn(32, 512, 1024, device="cuda"))


def gpu_bound() -> Step:
    return training(encoder(1024, 4), torch.randn(64, 512, 1024, device="cuda"), reads_loss=False)


def compiled() -> Step:
    layers = [torch.nn.Linear(2048, 2048), torch.nn.GELU(), torch.nn.LayerNorm(2048), torch.nn.Linear(2048, 2048)]
    return training(torch.compile(torch.nn.Sequential(*layers).cuda()), torch.randn(32768, 2048, device="cuda"))


def two_streams() -> Step:
    """Its kernels fit on the GPU side by side."""
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    matrix = torch.randn(2048, 2048, device="cuda")
    torch.cuda.synchronize()

    def step() -> None:
        for _ in range(20):
            with torch.cuda.stream(streams[0]):
                (matrix @ matrix).relu_()
            with torch.cuda.stream(streams[1]):
                torch.cuda._sleep(300_000)
        torch.cuda.synchronize()

    return step


def contending_streams() -> Step:
    """Each of its kernels could fill the GPU, so they wait for each other."""
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    matrix, values = torch.randn(2048, 2048, device="cuda"), torch.randn(32 << 20, device="cuda")
    torch.cuda.synchronize()

    def step() -> None:
        for _ in range(20):
            with torch.cuda.stream(streams[0]):
                (matrix @ matrix).relu_()
            with torch.cuda.stream(streams[1]):
                values.sin().cumsum(0)
        torch.cuda.synchronize()

    return step


def graphs() -> Step:
    matrix = torch.randn(2048, 2048, device="cuda")
    (matrix @ matrix).relu_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(5):
            (matrix @ matrix).relu_()

    def step() -> None:
        graph.replay()
        matrix.sin().sum().item()

    return step


def launch_bound() -> Step:
    return training(encoder(256, 12), torch.randn(1, 32, 256, device="cuda"), reads_loss=False)


def slow_loader() -> None:
    time.sleep(0.02)  # loader


def loader_bound() -> Step:
    train = training(encoder(1024, 2), torch.randn(16, 512, 1024, device="cuda"))

    def step() -> None:
        slow_loader()
        train()

    return step


def sync_bound() -> Step:
    values = torch.randn(1 << 20, device="cuda")
    return lambda: [values.sum().item() for _ in range(100)]


def copy_bound() -> Step:
    batch = torch.randn(64 << 20).pin_memory()
    return lambda: batch.to("cuda", non_blocking=True).sum().item()


def spinning() -> Step:
    """Its second argument scales the length of one of its kernels."""
    matrix = torch.randn(2048, 2048, device="cuda")

    def step() -> None:
        torch.cuda._sleep(int(200_000 * float(sys.argv[2])))
        (matrix @ matrix).relu_()

    return step


def jax_training() -> Step:
    def loss(weights: list[jax.Array], values: jax.Array) -> jax.Array:
        for weight in weights:
            values = jax.nn.softmax(jnp.tanh(values @ weight))
        return jnp.mean(values**2)

    @jax.jit
    def update(weights: list[jax.Array], values: jax.Array) -> list[jax.Array]:
        return [weight - 0.01 * slope for weight, slope in zip(weights, jax.grad(loss)(weights, values), strict=True)]

    weights, batch = [jnp.full((2048, 2048), 0.01)] * 3, jnp.ones((16384, 2048))
    return lambda: jax.block_until_ready(update(weights, batch))


def run(step: Step, seconds: float, least_steps: int = 0) -> dict[str, Any]:
    started, steps = time.monotonic_ns(), 0
    while time.monotonic_ns() - started < seconds * 1e9 or steps < least_steps:
        step()
        steps += 1
    if "torch" in sys.modules:
        torch.cuda.synchronize()
    return {"steps": steps, "ns": time.monotonic_ns() - started}


def profile_torch(step: Step, seconds: float) -> tuple[dict[str, Any], list[Activity]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        done = run(step, seconds)
    events = profiler.profiler.kineto_results.events()
    on_gpu = (it for it in events if it.device_type() == torch.autograd.DeviceType.CUDA)
    return done, [(it.name(), it.start_ns(), it.duration_ns()) for it in on_gpu]


def profile_operators(step: Step, seconds: float) -> dict[str, Any]:
    """Adds the nanoseconds on the GPU of each operator that no other called."""
    with torch.profiler.profile() as profiler:
        done = run(step, seconds)
    operators: dict[str, float] = collections.defaultdict(float)
    pending = [event for event in profiler.events() if event.cpu_parent is None]
    while pending:
        event = pending.pop()
        if event.name.startswith("aten::"):
            operators[event.name] += 1000 * event.device_time_total
        else:
            pending += event.cpu_children
    return done | {"operators": operators}


def profile_jax(step: Step, seconds: float) -> tuple[dict[str, Any], list[Activity]]:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            done = run(step, seconds)
        data = jax.profiler.ProfileData.from_file(glob.glob(f"{folder}/**/*.xplane.pb", recursive=True)[0])
        lines = [line for plane in data.planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
        return done, [(it.name, it.start_ns, it.duration_ns) for line in lines for it in line.events]


def summary(activities: list[Activity]) -> dict[str, Any]:
    """The launches and nanoseconds of each kernel, and the busy time, without copies to or from the host."""
    kernels: dict[str, list[float]] = collections.defaultdict(lambda: [0, 0])
    busy_ns: float = 0
    end_ns: float = 0
    for name, start_ns, duration_ns in sorted(activities, key=lambda it: it[1]):
        if "HtoD" in name or "DtoH" in name:
            continue
        kernels[name][0] += 1
        alone_ns = max(0, start_ns + duration_ns - max(start_ns, end_ns))
        # On one stream, only a dependent launch overlaps the kernel before it. gputrace gives that time to the earlier.
        kernels[name][1] += duration_ns if "streams" in sys.argv[1] else alone_ns
        busy_ns += alone_ns
        end_ns = max(end_ns, start_ns + duration_ns)
    return {"kernels": kernels, "busy_ns": busy_ns}


def main() -> None:
    name = sys.argv[1]
    step = jax_training() if name == "jax" else globals()[name]()
    run(step, 0, 3)
    driver = ctypes.CDLL("libcuda.so.1")
    print(json.dumps({"pid": os.getpid()}), flush=True)
    for line in sys.stdin:
        command, amount = line.split()
        if command == "profile":
            done, activities = (profile_jax if name == "jax" else profile_torch)(step, float(amount))
            done |= summary(activities)
        elif command == "operators":
            done = profile_operators(step, float(amount))
        else:
            driver.cuProfilerStart()
            done = run(step, float(amount)) if command == "run" else run(step, 0, int(amount))
            driver.cuProfilerStop()
        print(json.dumps(done), flush=True)


main()
