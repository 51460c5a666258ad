"""What gputrace costs a PyTorch step, beside CUPTI, torch.profiler and Nsight Systems, and how fast it collects."""

import argparse
import contextlib
import importlib
import json
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import WORKLOADS, Harness

STEPS = {"launch-bound": 25, "gpu-bound": 3}
# Their calls fit the rings.
BACKLOG_STEPS = 40
# What the real driver takes for an empty kernel.
REAL_LAUNCH_NS = 3500


class Worker:
    def __init__(self, before: list[str], after: list[str]) -> None:
        command = [*before, sys.executable, str(WORKLOADS / "timed.py"), *after]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def step_ms(self, model: str, steps: int = 0) -> float:
        assert self.process.stdout
        print(model, steps or STEPS[model], file=self.process.stdin, flush=True)
        return next(float(line.split()[1]) for line in self.process.stdout if line.startswith("ms "))


@contextlib.contextmanager
def attached(harness: Harness, worker: Worker, name: str, *options: str) -> Iterator[subprocess.Popen[bytes]]:
    """It records to a file and prints nothing, as it does for a command."""
    recording = harness.folder / name
    recording.unlink(missing_ok=True)
    command = [str(harness.gputrace), *options, "--quiet", "-o", str(recording), "-p", str(worker.process.pid)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as tracer:
        while tracer.poll() is None and not (recording.exists() and recording.stat().st_size):
            time.sleep(0.01)
        yield tracer
        tracer.terminate()


def overheads(harness: Harness, worker: Worker, peers: dict[str, Worker], model: str, rounds: int) -> None:
    def traced(*options: str) -> float:
        with attached(harness, worker, "run.jsonl", *options):
            return worker.step_ms(model)

    untraced = partial(worker.step_ms, model)
    ways: dict[str, Callable[[], float]] = {"untraced": untraced, "gputrace": traced, "control": untraced}
    ways |= {option: partial(traced, option) for option in ["--sample-returns", "--entry-only", "--tensors"]}
    ways |= {name: partial(peer.step_ms, model) for name, peer in peers.items()}
    times: dict[str, list[float]] = {name: [] for name in ways}
    names = list(ways)
    for first in range(rounds + 1):
        for name in names[first % len(names) :] + names[: first % len(names)]:
            times[name].append(ways[name]())
    # The first round warms up.
    medians = {name: statistics.median(all_ms[1:]) for name, all_ms in times.items()}
    base = medians.pop("untraced")
    added = (f"{name} {ms - base:+.2f} ms ({ms / base - 1:+.1%})" for name, ms in medians.items())
    print(f"a {model} step takes {base:.2f} ms;", ", ".join(added), flush=True)


def attach_time(harness: Harness, worker: Worker, rounds: int) -> None:
    times = []
    for _ in range(rounds):
        started = time.monotonic()
        with attached(harness, worker, "run.jsonl"):
            times.append(time.monotonic() - started)
    print(f"attaching takes {statistics.median(times) * 1e3:.0f} ms", flush=True)


def cpu_ns(pid: int) -> dict[str, int]:
    return {task.name: int((task / "schedstat").read_text().split()[0]) for task in Path(f"/proc/{pid}/task").iterdir()}


def collection(harness: Harness, worker: Worker, name: str) -> None:
    """Lets a backlog of real calls build up, and times the work that clearing it takes."""
    spent: dict[str, int] = {}
    with attached(harness, worker, name) as tracer:
        time.sleep(1)
        for _ in range(8):
            tracer.send_signal(signal.SIGSTOP)
            worker.step_ms("launch-bound", BACKLOG_STEPS)
            before = cpu_ns(tracer.pid)
            tracer.send_signal(signal.SIGCONT)
            time.sleep(0.2)
            for thread, ns in cpu_ns(tracer.pid).items():
                spent[thread] = spent.get(thread, 0) + ns - before.get(thread, 0)
        peak = Path(f"/proc/{tracer.pid}/status").read_text().split("VmHWM:")[1].split()[0]
    report = json.loads(subprocess.check_output([harness.gputrace, "report", "--json", harness.folder / name]))
    calls = sum(totals["count"] for totals in report["processes"][0]["calls"])
    print(
        f"to {name}: {calls} calls, {report['lost']} lost; {calls / max(spent.values()) * 1e3:.2f} million a second",
        f"on the busiest thread, {sum(spent.values()) / calls:.0f} ns of CPU each in all; {int(peak) * 1024e-6:.0f} MB",
    )


def cupti_worker(harness: Harness) -> Worker:
    """It uses the CUPTI that PyTorch's wheels bring, so that the process has only one."""
    wheels = importlib.import_module("nvidia").__path__
    library = next(found for folder in wheels for found in Path(folder).glob("*/lib/libcupti.so.*"))
    options = ["-shared", "-Xcompiler=-fPIC", "-cudart=none", f"-I{library.parent.parent}/include"]
    options += [f"-Xlinker=--no-as-needed,{library},-rpath={library.parent}"]
    tracer = harness.nvcc("cupti_tracer.so", "cupti_tracer.c", *options)
    return Worker(["env", f"CUDA_INJECTION64_PATH={tracer}"], [])


@dataclass
class Loops:
    """Each thread launches an empty kernel. On the stand-in driver no process waits for another's GPU."""

    title: str
    processes: int = 1
    threads: int = 1
    launches: int = 300_000
    work_ns: int = 0
    is_stand_in: bool = True

    def measure(self, harness: Harness) -> None:
        script = 'for _ in $(seq "$1"); do "$0" "$2" "$3" launch "$4" & done; wait'
        arguments = [harness.folder / "spin", self.processes, self.threads, self.launches, self.work_ns]
        job = ["env", f"LD_LIBRARY_PATH={harness.folder}/stand-in"] if self.is_stand_in else []
        job += ["sh", "-c", script, *map(str, arguments)]
        recording = harness.folder / "loops.jsonl.zst"
        tracer = [str(harness.gputrace), "-o", str(recording), "--"]
        printed = [subprocess.check_output([*before, *job], stderr=subprocess.DEVNULL) for before in ([], tracer)]
        alone, traced = (statistics.median(map(float, lines.split())) for lines in printed)
        lost = json.loads(subprocess.check_output([harness.gputrace, "report", "--json", recording]))["lost"]
        loops = self.processes * self.threads
        print(
            f"{self.title}: {alone:.0f} ns a launch untraced, {traced:.0f} traced;",
            f"{loops / traced * 1e3:.2f} million a second; {lost} of {loops * self.launches} lost",
            flush=True,
        )


def flat_out(harness: Harness) -> None:
    harness.build("spin")
    for processes in [1, 8]:
        Loops(f"{processes} on the one GPU", processes, is_stand_in=False).measure(harness)
    Loops("1 at the real driver's pace", work_ns=REAL_LAUNCH_NS).measure(harness)
    # The queues hold half a million calls, so a shorter run could hide a loss.
    Loops("8 at the real driver's pace", 8, launches=2_000_000, work_ns=REAL_LAUNCH_NS).measure(harness)
    for threads in [4, 8, 16]:
        Loops(f"{threads} threads of one process", threads=threads, launches=4_000_000 // threads).measure(harness)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__ + " It needs root.")
    parser.add_argument("--gputrace", type=Path, required=True)
    parser.add_argument("--nsys", default=shutil.which("nsys"), help="the path of Nsight Systems")
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        harness, worker = Harness(arguments.gputrace.resolve(), Path(scratch)), Worker([], [])
        peers = {"torch.profiler": Worker([], ["profile"]), "another untraced process": Worker([], [])}
        peers["CUPTI"] = cupti_worker(harness)
        if arguments.nsys:
            nsys = [arguments.nsys, "profile", "-t", "cuda", "-s", "none", "--cpuctxsw=none", "-o", f"{scratch}/nsys"]
            peers["Nsight Systems"] = Worker(nsys, [])
        for model in STEPS:
            worker.step_ms(model)
            overheads(harness, worker, peers, model, arguments.rounds)
        attach_time(harness, worker, arguments.rounds)
        for name in ["run.jsonl", "run.jsonl.zst"]:
            collection(harness, worker, name)
        print("CUPTI counted", peers.pop("CUPTI").process.communicate()[0].strip() or "nothing, so it did not run")
        for each in [worker, *peers.values()]:
            each.process.communicate()
        flat_out(harness)


if __name__ == "__main__":
    main()
