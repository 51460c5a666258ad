"""Checks with real frameworks. Each returns a line that says what it saw."""

import collections
import json
import subprocess
import sys

from harness import WORKLOADS, Harness, Traced, same


def kernel_runs(traced: Traced) -> dict[str, int]:
    """By name as the profilers print it."""
    kernels = [kernel for process in traced.report["processes"] for kernel in process["kernels"]]
    same([kernel for kernel in kernels if kernel["symbol"] is None], [], "kernels without a name")
    symbols = "\n".join(kernel["symbol"] for kernel in kernels)
    demangle = ["c++filt", "--no-verbose", "--no-recurse-limit"]
    names = subprocess.check_output(demangle, input=symbols, text=True).splitlines()
    runs: collections.Counter[str] = collections.Counter()
    for name, kernel in zip(names, kernels, strict=True):
        runs[name] += kernel["launches"] + kernel["graph_launches"]
    return +runs


def agrees_with_profiler(traced: Traced) -> str:
    expected: dict[str, int] = json.loads(traced.succeeded().stdout.splitlines()[-1])
    actual = kernel_runs(traced)
    # The profiler leaves a symbol as it is when its own demangler gives up.
    mangled = [name for name in expected if name.startswith("_Z")]
    plain = subprocess.check_output(["c++filt", "--no-verbose", "--no-recurse-limit"], input="\n".join(mangled), text=True)
    for symbol, name in zip(mangled, plain.splitlines(), strict=True):
        expected[name] = expected.pop(symbol)
    differing = {name: (expected.get(name), actual.get(name)) for name in expected | actual}
    same({name: pair for name, pair in differing.items() if pair[0] != pair[1]}, {}, "(profiler, gputrace) counts")
    same(len(expected) > 0, True, "the profiler saw kernels")
    return f"{sum(actual.values())} runs of {len(actual)} kernels equal the profiler's"


def launched_seven_times(traced: Traced, symbol: str, block: int) -> str:
    launches = [call["launch"] for call in traced.succeeded().events("call") if "launch" in call]
    shapes = [(launch["grid"], launch["block"]) for launch in launches if launch["kernel"] == symbol]
    same(shapes, [([4, 1, 1], [block, 1, 1])] * 7, f"launches of {symbol}")
    module = next(module for module in traced.process["modules"] if symbol in module["kernels"])
    same("sm_" in " ".join(module["image"]["targets"]), True, f"machine code in {module}")
    return f"7 launches of {symbol}, from a {module['image']['kind']}"


def resnet_started(harness: Harness) -> str:
    traced = harness.start("resnet-started", sys.executable, WORKLOADS / "resnet.py")
    same(traced.process["attached_late"], False, "attached_late")
    return agrees_with_profiler(traced)


def resnet_attached(harness: Harness) -> str:
    traced = harness.attach("resnet-attached", sys.executable, WORKLOADS / "resnet.py", "--wait")
    same(traced.process["attached_late"], True, "attached_late")
    return agrees_with_profiler(traced)


def static_cudart(harness: Harness) -> str:
    program = harness.nvcc("add", "add.cu", "-arch=native", "-cudart=static")
    traced = harness.start("static-cudart", program)
    same(traced.process["memory"]["device"]["peak_bytes"], 4096, "peak device memory")
    return launched_seven_times(traced, "_Z7add_onePf", 256)


def triton(harness: Harness) -> str:
    return launched_seven_times(harness.start("triton", sys.executable, WORKLOADS / "triton_add.py"), "add_one", 128)


def cupy(harness: Harness) -> str:
    return launched_seven_times(harness.start("cupy", sys.executable, WORKLOADS / "cupy_add.py"), "add_one", 256)


def jax(harness: Harness) -> str:
    traced = harness.start("jax", sys.executable, WORKLOADS / "jax_steps.py", XLA_PYTHON_CLIENT_MEM_FRACTION="0.1")
    return agrees_with_profiler(traced)


def torch_compile(harness: Harness) -> str:
    runs = kernel_runs(harness.start("torch-compile", sys.executable, WORKLOADS / "compiled.py").succeeded())
    compiled = {name: count for name, count in runs.items() if name.startswith("triton_")}
    same(min(compiled.values(), default=0) >= 3, True, f"each compiled kernel ran in each step: {compiled}")
    return f"{len(compiled)} compiled kernels"


CHECKS = [resnet_started, resnet_attached, torch_compile, jax, triton, cupy, static_cudart]
