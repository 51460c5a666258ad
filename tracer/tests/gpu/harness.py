"""Runs programs under gputrace for the checks."""

import json
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]
TESTS = Path(__file__).resolve().parent.parent
WORKLOADS = TESTS / "gpu" / "workloads"
TIMEOUT_S = 240


class Mismatch(Exception):
    pass


def same(actual: object, expected: object, what: str) -> None:
    if actual != expected:
        raise Mismatch(f"{what}: expected {expected!r:.1500}, got {actual!r:.1500}")


def has(text: str, *phrases: str) -> None:
    for phrase in phrases:
        if phrase not in text:
            raise Mismatch(f"no {phrase!r} in {text[-3000:]!r}")


@dataclass
class Traced:
    status: int
    stdout: str
    stderr: str
    recording: Path
    report: Json

    @property
    def process(self) -> Json:
        process: Json = self.report["processes"][0]
        return process

    def events(self, kind: str) -> list[Json]:
        with self.recording.open() as lines:
            return [event for event in map(json.loads, lines) if event["type"] == kind]

    def verdicts(self) -> str:
        """The findings as cases.txt writes them."""
        findings = [f"{it['severity']}:{it['rule']}".removeprefix("error:") for it in self.report["findings"]]
        return " ".join(findings) or "none"

    def succeeded(self) -> "Traced":
        same(self.status, 0, f"exit status (stderr ends {self.stderr[-800:]!r})")
        return self

    def healthy(self) -> "Traced":
        same([it for it in self.succeeded().report["findings"] if it["severity"] != "note"], [], "errors and warnings")
        return self


@dataclass
class Harness:
    gputrace: Path
    folder: Path
    seconds: float = 30

    def build(self, *programs: str) -> None:
        subprocess.run(["sh", TESTS / "programs" / "build.sh", self.folder, *programs], check=True)

    def nvcc(self, name: str, source: str, *options: str) -> Path:
        subprocess.run(["nvcc", *options, "-o", self.folder / name, WORKLOADS / source], check=True)
        return self.folder / name

    def tracer(self, name: str, *options: str) -> list[str]:
        elevate = [] if os.geteuid() == 0 else ["--sudo"]
        return [str(self.gputrace), *elevate, "-o", str(self.folder / f"{name}.jsonl"), *options]

    def start(
        self,
        name: str,
        *command: str | Path,
        calls: str = "default",
        stacks: str = "default",
        options: Sequence[str] = (),
        **variables: str,
    ) -> Traced:
        """Has gputrace start the command."""
        done = subprocess.run(
            [*self.tracer(name, "--calls", calls, "--stacks", stacks, *options), "--", *command],
            cwd=TESTS / "fixtures" / "images",
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
        return self.finish(name, done.returncode, done.stdout, done.stderr)

    def attach(self, name: str, *command: str | Path) -> Traced:
        """Attaches once the command says "ready", and lets it go on once gputrace is."""
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as target:
            assert target.stdout
            same(target.stdout.readline(), "ready\n", "the workload's first line")
            attach = self.tracer(name, "--json", "-p", str(target.pid))
            with subprocess.Popen(attach, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as tracer:
                assert tracer.stdout and target.stdin
                same(json.loads(tracer.stdout.readline())["type"], "start", "the first event")
                print(file=target.stdin, flush=True)
                _, summary = tracer.communicate(timeout=TIMEOUT_S)
            output, _ = target.communicate(timeout=TIMEOUT_S)
        return self.finish(name, target.returncode or tracer.returncode, output, summary)

    def dump(self, name: str, *pids: str) -> "subprocess.CompletedProcess[str]":
        elevate = [] if os.geteuid() == 0 else ["sudo"]
        command = [*elevate, str(self.gputrace), "dump", "-p", ",".join(pids), "-o", f"{self.folder}/{name}.jsonl"]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)

    def finish(self, name: str, status: int, stdout: str, stderr: str) -> Traced:
        recording = self.folder / f"{name}.jsonl"
        (self.folder / f"{name}.txt").write_text(stdout + stderr)
        report = json.loads(subprocess.check_output([self.gputrace, "report", "--json", recording]))
        same((report["complete"], report["lost"]), (True, 0), "complete, and events lost")
        if "older-kernels" not in name:
            same(report["calls_missed"], False, f"calls missed ({report['notices']})")
        return Traced(status, stdout, stderr, recording, report)
