"""Checks of NCCL, with two ranks that share the GPU."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time

from harness import WORKLOADS, Harness, Json, Traced, has, same

LIMIT_S = 60
STUCK_S = 5


def play(harness: Harness, scene: str, *, is_late: bool = False) -> Traced:
    """Traces a scene from its start, or from its sixth step. Ranks that are still there afterwards are killed."""
    name = f"ranks-{scene}{'-late' if is_late else ''}"
    go = harness.folder / f"{name}.go"
    go.unlink(missing_ok=True)
    command = [sys.executable, str(WORKLOADS / "ranks.py"), scene, str(go)]
    errors = harness.folder / f"{name}.stderr"
    with errors.open("w") as stderr, contextlib.ExitStack() as running:
        line = command if is_late else [*harness.tracer(name), "--", *command]
        job = tracer = running.enter_context(subprocess.Popen(line, stdout=subprocess.PIPE, stderr=stderr, text=True))
        assert job.stdout
        pids = [int(pid) for pid in job.stdout.readline().split()]

        def kill_ranks() -> None:
            for pid in pids if job.poll() is None else []:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

        watchdog = threading.Timer(LIMIT_S, kill_ranks)
        watchdog.start()
        try:
            same(job.stdout.readline(), "ready\n", "the ranks' first line")
            if is_late:
                attach = harness.tracer(name, "--quiet", "-p", str(job.pid))
                tracer = running.enter_context(subprocess.Popen(attach, stdout=stderr, stderr=stderr, text=True))
                recording = harness.folder / f"{name}.jsonl"
                while tracer.poll() is None and not (recording.exists() and recording.stat().st_size):
                    time.sleep(0.05)
            go.touch()
            same(job.stdout.readline(), "trained\n", "the ranks' second line")
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(STUCK_S if scene in ("asleep", "different") else LIMIT_S)
        finally:
            watchdog.cancel()
            kill_ranks()
        tracer.wait(LIMIT_S)
    return harness.finish(name, job.returncode, "", errors.read_text())


def finding(traced: Traced, rule: str, *words: str) -> str:
    found: list[Json] = [it for it in traced.report["findings"] if it["rule"] == rule]
    same(len(found), 1, f"findings of {rule} among {traced.verdicts()}")
    text = json.dumps({**found[0], "stack": None})
    same([word for word in words if word not in text], [], f"words missing from {text}")
    return str(found[0]["message"])


def ranks_healthy(harness: Harness) -> str:
    traced = play(harness, "healthy").healthy()
    ranks = traced.report["communicators"][0]["ranks"]
    same([(it["rank"], it["counted_from_start"]) for it in ranks], [(0, True), (1, True)], "the ranks")
    same(ranks[0]["collectives"], ranks[1]["collectives"], "their collectives")
    described = sorted((it["rank"], it["size"]) for it in traced.events("communicator"))
    same(described, [(0, 2), (1, 2)], "what NCCL's own memory says")
    return f"{ranks[0]['collectives']} collectives, late by {[it['late_ns'] for it in ranks]} ns"


def ranks_slow(harness: Harness) -> str:
    return finding(play(harness, "slow").succeeded(), "straggler-rank", "warning", "rank 1 calls")


def ranks_slow_late(harness: Harness) -> str:
    return finding(play(harness, "slow", is_late=True).succeeded(), "straggler-rank", "rank 1 calls")


def ranks_asleep(harness: Harness) -> str:
    return finding(play(harness, "asleep"), "collective-mismatch", "rank 1 has not arrived", "ranks.py:14")


def ranks_asleep_late(harness: Harness) -> str:
    traced = play(harness, "asleep", is_late=True)
    return finding(traced, "collective-mismatch", "rank 1 has probably not arrived", "ranks.py:14")


def ranks_different(harness: Harness) -> str:
    traced = play(harness, "different")
    return finding(traced, "collective-mismatch", "rank 1 called Reduce", "ranks.py:45", "ranks.py:47")


def dumped(harness: Harness, scene: str) -> str:
    """What `dump` prints once the scene's ranks are stuck."""
    name = f"ranks-{scene}-dump"
    go = harness.folder / f"{name}.go"
    go.touch()
    command = [sys.executable, str(WORKLOADS / "ranks.py"), scene, str(go)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as job:
        assert job.stdout
        pids = job.stdout.readline().split()
        try:
            same([job.stdout.readline(), job.stdout.readline()], ["ready\n", "trained\n"], "the ranks' lines")
            time.sleep(2)
            done = harness.dump(name, *pids)
        finally:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
    return harness.finish(name, done.returncode, done.stdout, done.stderr).succeeded().stdout


def ranks_asleep_dumped(harness: Harness) -> str:
    has(dumped(harness, "asleep"), "STALLED", "> ranks.py:48", "> ranks.py:14", "rank 1 has not arrived at 1 AllR")
    return "one rank waits for the GPU, and the other is asleep"


def ranks_different_dumped(harness: Harness) -> str:
    has(dumped(harness, "different"), "STALLED", "> ranks.py:48", "rank 1 launched 1 Reduce")
    return "the rank in the other collective is named"


CHECKS = [
    *[ranks_healthy, ranks_slow, ranks_slow_late],
    *[ranks_asleep, ranks_asleep_late, ranks_asleep_dumped, ranks_different, ranks_different_dumped],
]
