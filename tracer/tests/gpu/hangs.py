"""Checks that a job that stands still is explained down to its line, by a capture and by `dump`."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness import WORKLOADS, Harness, Traced, has, same

JOB = WORKLOADS / "hanging.py"
PATIENCE_S = 20


def line_of(comment: str) -> str:
    lines = JOB.read_text().splitlines()
    return f"hanging.py:{next(number for number, line in enumerate(lines, 1) if line.endswith(f'# {comment}'))} "


@contextmanager
def job(kind: str) -> Iterator["subprocess.Popen[str]"]:
    """The job once it is ready. It is killed at the end, and its kernel with it."""
    command = [sys.executable, str(JOB), kind]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as target:
        try:
            assert target.stdout
            same(target.stdout.readline(), "ready\n", "the workload's first line")
            yield target
        finally:
            target.kill()


def captured(harness: Harness, kind: str, seconds: int, *options: str) -> Traced:
    """Attaches, and then lets the job get stuck."""
    name = f"stuck-{kind}-capture"
    with job(kind) as target:
        attach = harness.tracer(name, "--json", "--duration", str(seconds), "-p", str(target.pid), *options)
        with subprocess.Popen(attach, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as tracer:
            assert tracer.stdout
            same(json.loads(tracer.stdout.readline())["type"], "start", "the first event")
            print(file=target.stdin, flush=True)
            _, summary = tracer.communicate(timeout=PATIENCE_S)
    return harness.finish(name, tracer.returncode, "", summary).succeeded()


def dumped(harness: Harness, kind: str) -> tuple[Traced, str]:
    """Lets the job get stuck, and then dumps it. Also says how long that took."""
    name = f"stuck-{kind}-dump"
    with job(kind) as target:
        print(file=target.stdin, flush=True)
        time.sleep(1)
        started = time.monotonic()
        done = harness.dump(name, str(target.pid))
        ended = time.monotonic()
        same(target.poll(), None, "the job's status after the dump")
    traced = harness.finish(name, done.returncode, done.stdout, done.stderr).succeeded()
    looks = " and ".join(f"{snapshot['ts_ns'] / 1e9:.1f}s" for snapshot in traced.events("snapshot"))
    traced_s = traced.events("end")[0]["ts_ns"] / 1e9
    return traced, f"the dump took {ended - started:.1f}s; it traced for {traced_s:.1f}s, and looked at {looks}"


def stuck_kernel_by_capture(harness: Harness) -> str:
    traced = captured(harness, "kernel", 5, "--stacks", "all")
    same(traced.verdicts(), "warning:stalled-call", "findings")
    evidence = "; ".join(traced.report["findings"][0]["evidence"])
    has(evidence, "spin_kernel", f"launched from: {line_of('launch')}", "queued behind it")
    has(traced.stderr, line_of("wait"))
    return evidence


def stuck_kernel_by_dump(harness: Harness) -> str:
    traced, took = dumped(harness, "kernel")
    has(traced.stdout, "STALLED: the GPU has been on one operation", "in cuCtxSynchronize", f"> {line_of('wait')}")
    same(traced.verdicts(), "warning:stalled-call", "findings")
    return took


def stuck_loader_by_capture(harness: Harness) -> str:
    traced = captured(harness, "loader", 7).healthy()
    has(traced.stderr, "note[stalled-host]", line_of("load"))
    return traced.verdicts()


def stuck_loader_by_dump(harness: Harness) -> str:
    traced, took = dumped(harness, "loader")
    has(traced.healthy().stdout, "idle: the GPU has had nothing to run", f"> {line_of('load')}")
    return took


def stuck_nowhere_by_dump(harness: Harness) -> str:
    traced, took = dumped(harness, "healthy")
    has(traced.healthy().stdout, "1 GPU process: healthy", "the GPU is making progress")
    return took


CHECKS = [
    stuck_kernel_by_capture,
    stuck_kernel_by_dump,
    stuck_loader_by_capture,
    stuck_loader_by_dump,
    stuck_nowhere_by_dump,
]
