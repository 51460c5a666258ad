"""Checks GPU time against the frameworks' profilers, the verdicts, gating by time, and what sampling costs."""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from frameworks import demangled_counts
from harness import TIMEOUT_S, WORKLOADS, Harness, Json, Mismatch, same

# JAX replays graphs, which are timed whole, unless it is told not to.
WITHOUT_GRAPHS = {"XLA_FLAGS": "--xla_gpu_enable_command_buffer="}
# By name: the job, its variables, and the share of --seconds that it runs for.
MEASURED: dict[str, tuple[str, dict[str, str], float]] = {
    "resnet": ("resnet", {}, 1),
    "transformer": ("transformer", {}, 1),
    "two_streams": ("two_streams", {}, 1),
    "contending_streams": ("contending_streams", {}, 0.1),
    "jax": ("jax", WITHOUT_GRAPHS, 1),
    "jax_graphs": ("jax", {}, 0.1),
    "graphs": ("graphs", {}, 0.1),
    "compiled": ("compiled", {}, 1),
}
# The gputrace that attaches to these has --sample-returns.
SAMPLING_RETURNS = {"resnet", "two_streams"}
VERDICTS = {
    "gpu_bound": "gpu-bound",
    "launch_bound": "launch-bound",
    "loader_bound": "host-bound",
    "sync_bound": "sync-bound",
    "copy_bound": "copy-bound",
}
MAJOR_SHARE, TOLERANCE, BIAS_PER_LAUNCH_NS, BUSY_POINTS = 0.05, 0.05, 1500, 3
IDENTICAL_RUNS = 10
TOP_OPERATORS = 5


class Job:
    """A job of jobs.py, which gputrace starts unless `name` is None."""

    def __init__(self, harness: Harness, name: str | None, *words: str, **variables: str) -> None:
        self.harness = harness
        tracer = [*harness.tracer(name), "--"] if name else []
        self.summary = harness.folder / f"{name or words[0]}.txt"
        with self.summary.open("w") as stderr:
            self.process = subprocess.Popen(
                [*tracer, sys.executable, WORKLOADS / "jobs.py", *words],
                env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            )
        self.pid = 0

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def answer(self) -> Json:
        assert self.process.stdout
        line = self.process.stdout.readline()
        same(bool(line), True, f"an answer (stderr ends {self.summary.read_text()[-800:]!r})")
        answer: Json = json.loads(line)
        return answer

    def await_warm_up(self) -> None:
        self.pid = self.answer()["pid"]

    def tell(self, command: str) -> None:
        print(command, file=self.process.stdin, flush=True)

    def ask(self, command: str) -> Json:
        self.tell(command)
        return self.answer()

    def end(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        self.process.wait(TIMEOUT_S)

    @contextmanager
    def attached(self, name: str, *options: str) -> Iterator[int]:
        """Gives gputrace's pid once it is ready."""
        recording = self.harness.folder / f"{name}.jsonl"
        recording.unlink(missing_ok=True)
        with (self.harness.folder / f"{name}.txt").open("w") as stderr:
            tracer = subprocess.Popen(self.harness.tracer(name, "-q", "-p", str(self.pid), *options), stderr=stderr)
        try:
            while not (recording.exists() and recording.stat().st_size):
                same(tracer.poll(), None, "gputrace's exit status before it was ready")
                time.sleep(0.01)
            yield tracer.pid
        finally:
            tracer.send_signal(signal.SIGINT)
            tracer.wait(TIMEOUT_S)


def warmed_up(stack: ExitStack, jobs: dict[str, Job]) -> dict[str, Job]:
    for job in jobs.values():
        stack.enter_context(job)
    for job in jobs.values():
        job.await_warm_up()
    return jobs


def end_all(jobs: dict[str, Job]) -> None:
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(Job.end, jobs.values()))


def gpu_process(harness: Harness, name: str, *options: str) -> Json:
    command: list[str | Path] = [harness.gputrace, "report", "--json", harness.folder / f"{name}.jsonl", *options]
    report = json.loads(subprocess.check_output(command))
    process: Json = max(report["processes"], key=lambda it: len(it["calls"]))
    same(process["gpu"] is not None, True, f"GPU time in {name} ({report['notices']})")
    return process


def compare(harness: Harness, name: str, run: Json, profile: Json) -> tuple[str, list[str]]:
    """The profiler saw other steps of the same job, so its figures are scaled. Returns a line, and the misses."""
    process = gpu_process(harness, name, "--range", "profiler")
    gpu, scale = process["gpu"], run["steps"] / profile["steps"]
    points = 100 * (gpu["busy_ns"] / gpu["observed_ns"] - scale * profile["busy_ns"] / run["ns"])
    misses = [f"{name}: busy share off by {points:+.1f} points"] if abs(points) > BUSY_POINTS else []
    if gpu["kernel_ns"] is None:
        misses.append(f"{name}: no time by kernel")

    truths = demangled_counts((it, round(ns)) for it, (_, ns) in profile["kernels"].items())
    direct = [it for it in process["kernels"] if it["launches"] and not it["graph_launches"]]
    times, errors, launches = (
        demangled_counts((it["symbol"], it[field] or 0) for it in direct)
        for field in ("gpu_ns", "gpu_error_ns", "launches")
    )
    runs = demangled_counts((it, count) for it, (count, _) in profile["kernels"].items())
    major = []
    for kernel, count in launches.items():
        same(kernel in truths, True, f"{kernel} among the profiler's kernels")
        true_ns = truths[kernel] / runs[kernel] * count
        off_ns = times[kernel] - true_ns
        allowed_ns: float = errors[kernel]
        if truths[kernel] > MAJOR_SHARE * sum(truths.values()):
            major.append(100 * off_ns / true_ns)
            # The wait for another stream's kernel is not seen, and is only part of the stated error.
            if not name.startswith("contending"):
                allowed_ns = max(TOLERANCE * true_ns, BIAS_PER_LAUNCH_NS * count)
        if abs(off_ns) > allowed_ns:
            misses.append(f"{name}: {kernel:.70} off by {off_ns / 1e6:+.1f} ms of {true_ns / 1e6:.1f}")
    worst = f"{len(major)} major kernels within {max(map(abs, major), default=0):.1f}%"
    share = 100 * gpu["busy_ns"] / gpu["observed_ns"]
    rest = f"{len(launches)} kernels, {gpu['unattributed_ns'] / 1e6:.0f} ms unattributed, {gpu['samples']} samples"
    return f"{name}: {share:.1f}% busy ({points:+.1f} points), {worst}; {rest}", misses


def gpu_time_accuracy(harness: Harness) -> str:
    """One gputrace starts each job, and another attaches to it late."""
    cases = []
    with ExitStack() as stack:
        jobs = {
            name: Job(harness, f"{name}-started", job, **variables) for name, (job, variables, _) in MEASURED.items()
        }
        for name, job in warmed_up(stack, jobs).items():
            with job.attached(f"{name}-attached", *(["--sample-returns"] if name in SAMPLING_RETURNS else [])):
                run = job.ask(f"run {harness.seconds * MEASURED[name][2]}")
            profile = job.ask("profile 1")
            (harness.folder / f"{name}-truth.json").write_text(json.dumps({"run": run, "profile": profile}))
            cases += [(f"{name}-{mode}", run, profile) for mode in ("started", "attached")]
        end_all(jobs)
    with ThreadPoolExecutor(len(cases)) as pool:
        outcomes = list(pool.map(lambda case: compare(harness, *case), cases))
    lines = "".join(f"\n    {line}" for line, _ in outcomes)
    misses = "".join(f"\n    {miss}" for _, misses in outcomes for miss in misses)
    if misses:
        raise Mismatch(f"{lines}\n  misses:{misses}")
    return lines


def gpu_time_operators(harness: Harness) -> str:
    lines, misses = [], []
    with ExitStack() as stack:
        jobs = warmed_up(stack, {name: Job(harness, None, name) for name in ["resnet", "transformer"]})
        for name, job in jobs.items():
            with job.attached(f"{name}-operators", "--stacks", "all"):
                run = job.ask("run 5")
            profile = job.ask("operators 0.3")
            truths = {it: ns * run["steps"] / profile["steps"] for it, ns in profile["operators"].items()}
            expected = sorted(truths, key=truths.__getitem__, reverse=True)[:TOP_OPERATORS]
            top = gpu_process(harness, f"{name}-operators", "--range", "profiler")["operators"][:TOP_OPERATORS]
            off = (f"{it['name']} {it['gpu_ns'] / truths.get(it['name'], 1) - 1:+.1%}" for it in top)
            lines.append(f"{name}: {', '.join(off)}")
            if {it["name"] for it in top} != set(expected):
                misses.append(f"{name}: the profiler has {expected}")
        end_all(jobs)
    same(misses, [], f"top operators that differ from {lines}")
    return "; ".join(lines)


def gpu_time_verdicts(harness: Harness) -> str:
    with ExitStack() as stack:
        jobs = warmed_up(stack, {name: Job(harness, None, name) for name in VERDICTS})
        for name, job in jobs.items():
            with job.attached(name):
                job.ask("run 3")
        end_all(jobs)
    gpus = {name: gpu_process(harness, name)["gpu"] for name in VERDICTS}
    same({name: gpu["verdict"] for name, gpu in gpus.items()}, VERDICTS, "verdicts")
    same([name for name, gpu in gpus.items() if gpu["kernel_ns"] is None], [], "jobs without time by kernel")
    source = (WORKLOADS / "jobs.py").read_text().splitlines()
    line = next(number for number, text in enumerate(source, 1) if text.endswith("# loader"))
    summary = (harness.folder / "loader_bound.txt").read_text()
    same(f"jobs.py:{line}" in summary, True, f"the loader's line in {summary}")
    return ", ".join(f"{name} {100 * gpu['busy_ns'] / gpu['observed_ns']:.0f}% busy" for name, gpu in gpus.items())


def gpu_time_baseline(harness: Harness) -> str:
    scales = {"spin-baseline": "1", "spin-slower": "1.5"} | {f"spin-{number}": "1" for number in range(IDENTICAL_RUNS)}
    with ExitStack() as stack:
        jobs = warmed_up(stack, {name: Job(harness, name, "spinning", scale) for name, scale in scales.items()})
        for job in jobs.values():
            job.ask("steps 5000")
        end_all(jobs)
    counted, baseline = ["--range", "profiler"], harness.folder / "spin-baseline.json"
    report: list[str | Path] = [harness.gputrace, "report", "--json", "--brief", baseline.with_suffix(".jsonl")]
    baseline.write_bytes(subprocess.check_output([*report, *counted]))
    for name, scale in scales.items():
        check: list[str | Path] = [harness.gputrace, "check", harness.folder / f"{name}.jsonl", "--baseline", baseline]
        done = subprocess.run([*check, *counted], capture_output=True, text=True)
        same(done.returncode, int(scale != "1"), f"status for {name} ({done.stdout}{done.stderr})")
        breaches = [line for line in done.stdout.splitlines() if not line.startswith("note:")]
        same("spin_kernel" in "".join(breaches), scale != "1", f"the slower kernel's name in {done.stdout}")
    return f"{IDENTICAL_RUNS} unchanged runs pass, and a kernel 1.5 times slower is named"


def cpu_ns(pid: int) -> int:
    return sum(int((task / "schedstat").read_text().split()[0]) for task in Path(f"/proc/{pid}/task").iterdir())


def gpu_time_cost(harness: Harness) -> str:
    """Compares gputrace with and without --no-gpu-time, on ResNet and then on an idle GPU."""
    modes = {"on": [], "off": ["--no-gpu-time"]}
    step_ns: dict[str, list[float]] = {mode: [] for mode in modes}
    cpu: dict[str, list[float]] = {mode: [] for mode in modes}
    with Job(harness, None, "resnet") as job:
        job.await_warm_up()
        job.ask("run 1")
        for mode in ["on", "off", "off", "on"]:
            with job.attached(f"cost-{mode}", *modes[mode]) as tracer:
                job.ask("run 0.5")
                before_ns = cpu_ns(tracer)
                run = job.ask("run 2")
                cpu[mode].append(100 * (cpu_ns(tracer) - before_ns) / run["ns"])
                step_ns[mode].append(run["ns"] / run["steps"])
        with job.attached("idle-on") as on, job.attached("idle-off", *modes["off"]) as off:
            time.sleep(3.5)
            before = {"on": cpu_ns(on), "off": cpu_ns(off)}
            time.sleep(2)
            idle_cpu = {mode: 100 * (cpu_ns(pid) - before[mode]) / 2e9 for mode, pid in [("on", on), ("off", off)]}
    slower = 100 * (statistics.mean(step_ns["on"]) / statistics.mean(step_ns["off"]) - 1)
    busy_cost = statistics.mean(cpu["on"]) - statistics.mean(cpu["off"])
    idle_cost = idle_cpu["on"] - idle_cpu["off"]
    figures = f"step {slower:+.2f}%, CPU {busy_cost:+.1f}% of a core, and {idle_cost:+.2f}% when idle"
    same(slower < 1 and busy_cost < 10 and idle_cost < 0.5, True, f"within limits: {figures}")
    return figures


CHECKS = [gpu_time_accuracy, gpu_time_operators, gpu_time_verdicts, gpu_time_baseline, gpu_time_cost]
