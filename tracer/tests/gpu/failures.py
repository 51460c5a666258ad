"""Checks that the mistakes in workloads/failures, each from a public report, get their causes. They need sm_90."""

import sys

from driver import Check
from harness import WORKLOADS, Harness, Traced, same

# By program: the rule of its one error or warning, and words of that finding.
CAUSES: dict[str, tuple[str, list[str]]] = {
    "copy_past_end": ("bad-argument", ["64 KiB", "40 KiB"]),
    "vmm_granularity": ("bad-argument", ["5 MiB", "2 MiB"]),
    "tma_stride": ("bad-argument", ["200", "16"]),
    "stream_other_context": ("wrong-context", ["stream", "current"]),
    "context_reset": ("stale-handle", ["freed", "Reset"]),
    "too_few_arguments": ("bad-kernel-arguments", ["axpy, which takes 4"]),
    "huge_stack_frame": ("stack-too-large", ["count_bins", "400 KiB"]),
    "pitch_2d": ("runtime-refusal", ["pitch, 300, is less than the width, 1,200"]),
    "rank_as_device": ("no-such-device", ["device 11 was asked for, and one is visible"]),
    "host_pass_only": ("kernel-not-found", ["fill_tile", "__CUDA_ARCH__"]),
    "arch_guard": ("kernel-not-found", ["clear_bf16", "compute_75", "__CUDA_ARCH__"]),
    "nvrtc_include": ("compile-error", ["could not open cuda_fp16.h"]),
    "nvjitlink_lto_arch": ("link-target-mismatch", ["compute_100, newer than the link's sm_90"]),
    "graph_freed_buffer": ("sticky-error", ["the graph's kernel scale_rows points into memory that was freed"]),
    "embedding_assert.py": ("sticky-error", ["the kernel", "device-side assert", "it alone had started"]),
    "launch_escapes_capture": ("escaped-capture", ["add_bias went to a stream outside the capture"]),
    "lazy_load_deadlock": ("lazy-load-deadlock", ["raise_flag", "await_flag"]),
    "stale_last_error": ("no-such-device", ["device 100", "reported only later"]),
    "misaligned_rows": ("sticky-error", ["store_row", "make each row and each offset a multiple"]),
    "small_dev_shm.py": ("collective-failed", ["/dev/shm has no room", "No space left on device"]),
    "release_threshold": ("pool-refill", ["release threshold is 0"]),
}
HEALTHY = ["handled_graph_update", "ddp_two_ranks.py"]


def play(harness: Harness, name: str, *options: str) -> Traced:
    label = name + "".join(options)
    if name.endswith(".py"):
        return harness.start(label, sys.executable, WORKLOADS / "failures" / name, CUDA_VISIBLE_DEVICES="0")
    program = harness.nvcc(label, f"failures/{name}.cu", "-arch=sm_90", "-lcuda", "-lnvrtc", "-lnvJitLink", *options)
    return harness.start(label, program, CUDA_VISIBLE_DEVICES="0")


def has_cause(name: str, *options: str) -> Check:
    def check(harness: Harness) -> str:
        rule, words = CAUSES[name]
        found = [it for it in play(harness, name, *options).report["findings"] if it["severity"] != "note"]
        if rule == "lazy-load-deadlock":
            # The program's own alarm ends it inside the call.
            found = [it for it in found if it["rule"] != "died-in-call"]
        if rule == "collective-failed":
            # Each rank has its own.
            found = [it for it in found if it["pid"] == found[0]["pid"]]
        same([it["rule"] for it in found], [rule], "errors and warnings")
        text = "\n".join([found[0]["message"], *found[0]["evidence"], found[0]["fix"] or ""])
        same([it for it in words if it not in text], [], f"words that are not in {text!r}")
        return str(found[0]["message"])

    check.__name__ = " ".join(["failure", name, *options])
    return check


def is_healthy(name: str) -> Check:
    def check(harness: Harness) -> str:
        return play(harness, name).healthy().verdicts()

    check.__name__ = f"failure {name}"
    return check


def failure_in_a_stripped_runtime(harness: Harness) -> str:
    traced = play(harness, "pitch_2d", "-Xlinker=-s")
    same("linked in without symbols" in str(traced.report["notices"]), True, "a notice of the stripped runtime")
    return "the report says what cannot be seen"


CHECKS: list[Check] = [
    *map(has_cause, CAUSES),
    has_cause("pitch_2d", "-cudart=shared"),
    has_cause("rank_as_device", "-cudart=shared"),
    *map(is_healthy, HEALTHY),
    failure_in_a_stripped_runtime,
]
