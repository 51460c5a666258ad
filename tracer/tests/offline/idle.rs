//! The GPU's idle time, by what the host was doing.

use crate::script::Script;
use serde_json::{Value, json};

const MS: u64 = 1_000_000;

fn with_stacks(lines: &[(&str, u32)]) -> Script {
    let mut script = Script::default();
    script.event(json!({"type": "process", "change": "attach"}));
    for (id, (function, line)) in (1..).zip(lines) {
        let library = json!({"function": "get", "file": "/usr/lib/python3.12/queue.py", "line": 9});
        let own = json!({"function": function, "file": "data.py", "line": line});
        script.event(json!({"type": "stack", "id": id, "frames": [library, own], "cut": false}));
    }
    script
}

fn sample(script: &mut Script, ms: u64, tid: u32, weight_ms: u64, stack: Option<u64>) {
    script.event(json!({
        "type": "idle_sample", "ts_ns": ms * MS, "tid": tid, "weight_ns": weight_ms * MS,
        "brief": stack.is_none(), "stack": stack,
    }));
}

fn call(script: &mut Script, name: &str, tid: u32, ms: std::ops::Range<u64>) {
    let times = json!({"ts_ns": ms.start * MS, "dur_ns": (ms.end - ms.start) * MS, "tid": tid});
    script.call_with(name, json!({}), times);
}

/// Of a second in which the GPU was busy for 400 ms: what, which call, which line and how many ms.
fn causes(script: &mut Script) -> Value {
    script.event(json!({
        "type": "gpu_time", "ts_ns": 1000 * MS, "observed_ns": 1000 * MS, "busy_ns": 400 * MS,
        "samples": 1000, "deviation_ns": 0, "blind_ns": 0, "transfer_ns": 0, "work": [], "spans": [],
    }));
    let report = script.report();
    let causes = report["processes"][0]["gpu"]["idle"].as_array().unwrap().iter();
    let outline = |cause: &Value| {
        let ms = cause["ns"].as_u64().unwrap() / MS;
        json!([cause["doing"], cause["call"], cause["line"]["line"], ms])
    };
    causes.map(outline).collect()
}

#[test]
fn idle_time_is_split_between_the_users_lines_calls_and_launching() {
    let mut script = with_stacks(&[("slow_loader", 88), ("fetch", 12)]);
    sample(&mut script, 100, 1, 30, Some(1));
    sample(&mut script, 200, 1, 20, Some(2));
    call(&mut script, "cuMemAlloc_v2", 1, 150..250);
    sample(&mut script, 300, 1, 5, None);
    sample(&mut script, 400, 1, 5, None);
    call(&mut script, "cuLaunchKernel", 1, 399..401);
    let expected = json!([
        ["host", null, 88, 300],
        ["call", "cuMemAlloc_v2", 12, 200],
        ["launching", null, null, 100],
    ]);
    assert_eq!(causes(&mut script), expected);
}

#[test]
fn the_gpu_waits_for_the_thread_that_launches_next() {
    let mut script = with_stacks(&[("parked", 1), ("slow_loader", 88)]);
    sample(&mut script, 100, 2, 20, Some(1));
    sample(&mut script, 100, 1, 20, Some(2));
    call(&mut script, "cuLaunchKernel", 1, 150..151);
    assert_eq!(causes(&mut script), json!([["host", null, 88, 600]]));
}

#[test]
fn a_gap_that_has_not_ended_is_not_put_down_to_a_parked_autograd_thread() {
    let mut script = with_stacks(&[("slow_loader", 88)]);
    let frames = json!([{"library": "/lib/libc.so.6"}, {"library": "/torch/libtorch_cpu.so"}]);
    script.event(json!({"type": "stack", "id": 2, "frames": frames, "cut": false}));
    sample(&mut script, 100, 2, 20, Some(2));
    sample(&mut script, 100, 1, 20, Some(1));
    assert_eq!(causes(&mut script), json!([["host", null, 88, 600]]));
}

#[test]
fn a_gap_that_has_not_ended_counts_however_long_it_is() {
    let mut script = with_stacks(&[("slow_loader", 88)]);
    for ms in 100..900 {
        sample(&mut script, ms, 1, 1, Some(1));
    }
    assert_eq!(causes(&mut script), json!([["host", null, 88, 600]]));
    assert_eq!(script.report()["processes"][0]["gpu"]["idle"][0]["samples"], 800);
}
