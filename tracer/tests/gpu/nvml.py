"""Checks of NVML's counters."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from harness import WORKLOADS, Harness, Json, Traced, same


def fault(harness: Harness) -> Traced:
    """Runs a kernel that uses a bad address, once NVML has had time to start."""
    steps = "init load good.ptx get fault sleep 2000 launch sync sleep 500".split()
    return harness.start("counters-fault", harness.folder / "steps", *steps)


def listed_by_ps(harness: Harness) -> Json:
    command = [str(harness.folder / "steps"), *"quiet init alloc 1073741824 ready".split()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout
        job.stdout.readline()
        processes = json.loads(subprocess.check_output([harness.gputrace, "ps", "--json"]))["processes"]
        job.communicate(b"\n")
    own: Json = next(process for process in processes if process["pid"] == job.pid)
    return own


def counters(harness: Harness) -> str:
    """Gathers everything before it judges, so that a failure shows all of it."""
    with ThreadPoolExecutor() as pool:
        faulting, listing = pool.submit(fault, harness), pool.submit(listed_by_ps, harness)
        traced = harness.attach("counters", sys.executable, WORKLOADS / "matmul.py")
    faulted, own = faulting.result(), listing.result()
    gpus, utilisation = traced.process["counters"], traced.process["utilisation"]
    xids = [xid["code"] for xid in faulted.events("xid")]
    seen = f"{utilisation}; {gpus}; Xids {xids}, {faulted.verdicts()}; ps {own}"
    same(len(gpus), 1, f"GPUs in {seen}; events {traced.events('counters')[:2]}")
    gpu = gpus[0]
    holds = {
        "busy": (gpu["busy"] or 0) > 0.8,
        "SM activity": (gpu["sm"] or 0) > 0.5,
        "tensor activity": (gpu["tensor"] or 0) > 0.2,
        "DRAM activity": 0 < (gpu["dram"] or 0) < 0.8,
        "throttling is known": gpu["throttling"] is not None,
        "no warning": "warning:gpu-throttled" not in traced.verdicts(),
        "the fault's Xid": any(code in (13, 31, 43) for code in xids),
        "one finding for the fault": faulted.verdicts() == "sticky-error",
        # In a container, NVML may not be able to name a process.
        "memory in ps": gpu["other_users"] is None or (own["gpu_bytes"] or 0) >= 1 << 30,
    }
    same([name for name, held in holds.items() if not held], [], f"what is wrong in {seen}")
    return seen


CHECKS = [counters]
