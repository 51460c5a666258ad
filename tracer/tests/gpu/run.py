"""Checks gputrace on a real NVIDIA GPU. Needs root or sudo, cc, nvcc, PyTorch, Triton, CuPy and JAX, but no cargo."""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import collectives
import driver
import failures
import frameworks
import gating
import gpu_time
import hangs
import nvml
import production
import tensors
from harness import Harness


def run(harness: Harness, name: str, check: driver.Check) -> bool:
    started = time.monotonic()
    try:
        passed, detail = True, check(harness)
    except Exception as error:
        passed, detail = False, f"{type(error).__name__}: {error}"
    print(f"{'ok    ' if passed else 'FAILED'} {name} ({time.monotonic() - started:.0f}s): {detail}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gputrace", type=Path, required=True, help="the binary to check")
    parser.add_argument("--keep", type=Path, help="keep the recordings and summaries in this folder")
    parser.add_argument("--jobs", type=int, default=4, help="checks to run at once")
    parser.add_argument("--seconds", type=float, default=30, help="for how long each job of gpu_time_accuracy runs")
    parser.add_argument("only", nargs="*", help="run the checks whose names contain one of these")
    arguments = parser.parse_args()

    listed: list[driver.Check] = [
        *frameworks.CHECKS,
        *production.CHECKS,
        *collectives.CHECKS,
        *failures.CHECKS,
        *tensors.CHECKS,
        driver.expected_trace,
    ]
    checks = {check.__name__: check for check in listed}
    checks |= driver.cases()
    alone = {check.__name__: check for check in [*nvml.CHECKS, *gating.CHECKS, *gpu_time.CHECKS, *hangs.CHECKS]}
    checks |= alone
    chosen = {name: check for name, check in checks.items() if any(part in name for part in arguments.only or [""])}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as pool:
        harness = Harness(arguments.gputrace.resolve(), (arguments.keep or Path(scratch)).resolve(), arguments.seconds)
        harness.build("expect_cuda", "steps")
        together = [name for name in chosen if name not in alone]
        outcomes = list(pool.map(lambda name: run(harness, name, chosen[name]), together))
        # These measure time, so each needs the GPU to itself.
        outcomes += [run(harness, name, chosen[name]) for name in chosen if name in alone]
    print(f"{sum(outcomes)} passed, {len(outcomes) - sum(outcomes)} failed")
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
