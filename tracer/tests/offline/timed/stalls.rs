//! What a stall is put down to, and calls from before the attach.

use crate::common::assert_has;
use crate::script::Script;
use serde_json::{Value, json};

const MS: u64 = 1_000_000;

fn attached() -> Script {
    let mut script = Script::default();
    script.event(json!({"type": "process", "change": "attach"}));
    script.event(json!({
        "type": "library", "api": "cuda", "path": "/lib/libcuda.so.1", "late": true, "stub": false,
    }));
    let frames = [json!({"function": "step", "file": "train.py", "line": 41})];
    script.event(json!({"type": "stack", "id": 1, "frames": frames, "cut": false}));
    script
}

fn snapshot_of(script: &mut Script, ms: u64, threads: Value) {
    script.event(json!({
        "type": "snapshot", "ts_ns": ms * MS, "dur_ns": 0, "threads": threads, "omitted_threads": 0,
        "time_of_day_ns": (36_060_000 + ms) * MS,
    }));
}

/// The main thread is inside `call`, or in host code.
fn snapshot(script: &mut Script, ms: u64, call: Option<&str>) {
    let calls = Vec::from_iter(call.map(|name| json!({"api": "cuda", "name": name})));
    snapshot_of(script, ms, json!([{"tid": 1, "stack": 1, "calls": calls}]));
}

fn open(script: &mut Script, name: &str) {
    script.event(json!({"type": "open", "tid": 1, "api": "cuda", "name": name, "args": {}}));
}

/// The first six seconds, as one window. `more` overrides the fields of an idle one.
fn window(script: &mut Script, more: Value) {
    let mut window = json!({
        "type": "gpu_time", "ts_ns": 6000 * MS, "observed_ns": 6000 * MS, "busy_ns": 0, "samples": 99,
        "deviation_ns": 0, "blind_ns": 0, "transfer_ns": 0, "work": [], "spans": [],
        "unchanged_ns": 5500 * MS,
    });
    window.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    script.event(window);
}

fn blocked_ms(script: &Script) -> Option<u64> {
    script.report()["processes"][0]["syncs"][0]["total_ns"].as_u64().map(|ns| ns / MS)
}

fn evidence(script: &Script) -> String {
    script.report()["findings"][0]["evidence"].to_string()
}

#[test]
fn a_call_from_before_the_attach_stalls_for_as_long_as_it_was_seen() {
    let mut script = attached();
    snapshot(&mut script, 100, Some("cuCtxSynchronize"));
    script.finds("none", "");
    snapshot(&mut script, 7100, Some("cuCtxSynchronize"));
    script.finds("warning:stalled-call", "had not returned after at least 7.0s");
    snapshot(&mut script, 9000, None);
    script.finds("note:stalled-call", "took at least 7.0s");
    assert_eq!(blocked_ms(&script), Some(7000));
}

#[test]
fn a_thread_that_is_twice_in_one_function_need_not_have_stalled() {
    let twice = |name: &str, between: fn(&mut Script)| {
        let mut script = attached();
        snapshot(&mut script, 0, Some(name));
        between(&mut script);
        snapshot(&mut script, 3000, Some(name));
        script.finds("none", "");
    };
    twice("cuCtxSynchronize", |script| _ = script.call("cuCtxSynchronize", json!({})));
    twice("cuCtxSynchronize", |script| _ = script.lose("sync"));
    twice("cuStreamQuery", |_| {});
}

#[test]
fn a_traced_call_that_snapshots_saw_counts_once() {
    let mut script = attached();
    snapshot(&mut script, 100, Some("cuCtxSynchronize"));
    snapshot(&mut script, 2100, Some("cuCtxSynchronize"));
    script.call_with("cuCtxSynchronize", json!({}), json!({"ts_ns": 50 * MS, "dur_ns": 3000 * MS}));
    script.finds("note:stalled-call", "took 3.0s");
    assert_eq!(blocked_ms(&script), Some(3000));
}

#[test]
fn a_long_wait_for_a_gpu_that_makes_progress_is_healthy() {
    let mut script = attached();
    snapshot(&mut script, 100, Some("cuCtxSynchronize"));
    snapshot(&mut script, 5000, Some("cuCtxSynchronize"));
    window(&mut script, json!({"busy_ns": 6000 * MS, "unchanged_ns": MS}));
    script.finds("note:stalled-call", "making progress");
    assert_eq!(script.report()["processes"][0]["snapshot"]["state"], "healthy");
}

fn queued_behind_an_endless_kernel(next: &str, waiting_call: &str) -> Script {
    let mut script = attached();
    script.launch("done", "0x0", json!({})).launch("endless", "0x0", json!({}));
    script.launch("elsewhere", "0x7", json!({})).launch(next, "0x0", json!({}));
    open(&mut script, waiting_call);
    let work = json!({
        "kind": "kernel", "kernel": "endless", "stack": 1, "gpu_ns": 5000 * MS, "samples": 99,
        "deviation_ns": 0,
    });
    let span = json!({
        "work": 0, "tid": 1, "call_ns": 4 * MS, "stream": "0x0", "start_ns": 1000 * MS,
        "end_ns": 6000 * MS,
    });
    window(&mut script, json!({"busy_ns": 5000 * MS, "work": [work], "running": [span]}));
    script
}

#[test]
fn only_a_call_that_can_wait_for_the_gpu_is_blamed_on_a_kernel() {
    let waiting = queued_behind_an_endless_kernel("next", "cuCtxSynchronize");
    let expected = json!([
        "the GPU is running: the kernel endless, for at least 5.0s",
        "launched from: train.py:41 in step",
        "queued behind it: next",
        "seen as: cuCtxSynchronize(): still running",
    ]);
    assert_eq!(evidence(&waiting), expected.to_string());
    assert_eq!(blocked_ms(&waiting), Some(5992));

    let linking = queued_behind_an_endless_kernel("next", "cuLinkDestroy");
    linking.finds("warning:stalled-call", "this call does not wait for the GPU");
    assert!(!linking.report()["findings"].to_string().contains("kernel"));
}

#[test]
fn a_finding_keeps_the_operation_in_the_name_of_a_generic_kernel() {
    let symbol = "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_11FillFunctorIfEESt5arrayIPcLm1EEEEviT0_T1_";
    let waiting = queued_behind_an_endless_kernel(symbol, "cuCtxSynchronize");
    assert_has(&evidence(&waiting), "queued behind it: Fill<float> [vectorized_elementwise 4]");
}

#[test]
fn a_wait_while_the_gpu_idles_is_put_down_to_what_else_was_queued() {
    let mut script = attached();
    script.call("cuStreamWaitValue32_v2", json!({})).call("cuCtxSynchronize", json!({}));
    script.launch("innocent", "0x0", json!({}));
    script.call("cuStreamWaitEvent", json!({})).call("cuLaunchHostFunc", json!({}));
    open(&mut script, "cuCtxSynchronize");
    window(&mut script, json!({}));
    script.finds("warning:stalled-call", "idle for at least 5.5s");
    script.finds("warning:stalled-call", "a host function (cuLaunchHostFunc)");
    script.finds("warning:stalled-call", "a wait for an event (cuStreamWaitEvent)");
    assert!(!evidence(&script).contains("innocent") && !evidence(&script).contains("WaitValue"));

    let frames = json!([
        {"function": "callback", "file": "app.c", "line": 7, "library": "/app"},
        {"library": "/lib/libcuda.so.1"},
        {"function": "start_thread", "library": "/lib/libc.so.6"},
    ]);
    script.event(json!({"type": "stack", "id": 2, "frames": frames, "cut": false}));
    snapshot_of(&mut script, 6000, json!([{"tid": 9, "stack": 2, "calls": []}]));
    script.finds(
        "warning:stalled-call",
        "a host function is running: app.c:7 in callback, on thread 9",
    );
}

#[test]
fn an_idle_gpu_is_only_a_note_and_only_while_the_process_lives() {
    let mut script = attached();
    snapshot(&mut script, 100, None);
    window(&mut script, json!({}));
    script.finds("note:stalled-host", "train.py");
    script
        .event(json!({"type": "process", "change": "exit", "ts_ns": 6000 * MS, "exit_status": 0}));
    script.finds("none", "");
}

#[test]
fn old_lines_of_the_drivers_log_have_an_age_and_are_no_finding() {
    let mut script = attached();
    let text = "[10:00:00.000][7][CUDA][E] Returning 2 (CUDA_ERROR_OUT_OF_MEMORY) from cuMemAlloc";
    script.event(json!({"type": "log", "source": "driver", "text": text}));
    snapshot(&mut script, 500, None);
    script.finds("none", "");
    let line = &script.report()["processes"][0]["snapshot"]["driver_log"][0];
    assert_eq!(line["age_ns"], 60_500 * MS);
}
