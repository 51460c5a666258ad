"""Checks that hold the real driver to what the stand-in does in CI."""

import json
import signal
from collections.abc import Callable

from harness import TESTS, Harness, same

Check = Callable[[Harness], str]


def expected_trace(harness: Harness) -> str:
    traced = harness.start("expect", harness.folder / "expect_cuda", calls="all").succeeded()
    expected = [json.loads(line) for line in traced.stdout.splitlines()]
    calls = traced.events("call")
    same([call["name"] for call in calls], [call["name"] for call in expected], "calls")
    for call, expectation in zip(calls, expected, strict=True):
        same({key: call[key] for key in expectation}, expectation, call["name"])
    return f"{len(calls)} calls agree, argument for argument"


def case(name: str, steps: str, codes: str, findings: str) -> Check:
    def check(harness: Harness) -> str:
        traced = harness.start(name, harness.folder / "steps", *steps.split())
        crash = ["SEGV"] if traced.status == 128 + signal.SIGSEGV else []
        seen = " ".join(traced.stdout.split() + crash)
        same(seen in codes.split(" or "), True, f"codes {seen!r} among {codes!r}")
        rules, _, words = findings.partition(": ")
        same(traced.verdicts(), rules, "findings")
        text = json.dumps(traced.report["findings"], ensure_ascii=False)
        same(words in text, True, f"{words!r} in {text}")
        return rules

    return check


def cases() -> dict[str, Check]:
    lines = (TESTS / "cases.txt").read_text().splitlines()
    rows = [[cell.strip() for cell in line.split("|")] for line in lines if line and not line.startswith("#")]
    return {f"case {row[0]}": case(*row) for row in rows}
