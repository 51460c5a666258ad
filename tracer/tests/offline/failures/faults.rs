//! Which kernel faulted, and what it pointed to.

use super::{allocate, process, started};
use crate::script::Script;
use serde_json::{Value, json};

const ROWS: &str = "0x7f0000000000";
/// `scale_rows(int, float*)`
const SCALE_ROWS: &str = "_Z10scale_rowsiPf";
const FAULT_NS: u64 = 9_000_000_000;

fn fault(script: &mut Script, code: i32) {
    let more = json!({"ts_ns": FAULT_NS, "dur_ns": 0, "code": code});
    script.call_with("cuCtxSynchronize", json!({}), more);
}

fn was_running(script: &mut Script, running: Value) {
    script.event(json!({"type": "fault", "ts_ns": FAULT_NS, "running": running}));
}

/// Launches `scale_rows` at that time, with the event that gives its arguments.
fn launch_with(script: &mut Script, ts_ns: u64, stream: &str, words: Value) {
    let arguments = json!({"type": "kernel_arguments", "ts_ns": ts_ns, "tid": 1, "kernel": SCALE_ROWS, "words": words});
    let launch = json!({"kernel": SCALE_ROWS, "stream": stream});
    script.event(arguments);
    script.call_with(
        "cuLaunchKernel",
        json!({"f": "0xf"}),
        json!({"ts_ns": ts_ns, "launch": launch}),
    );
}

fn three_kernels() -> Script {
    let mut script = process();
    for kernel in ["index", "norm", "gelu"] {
        script.launch(kernel, "0x0", json!({}));
    }
    script
}

#[test]
fn the_kernel_in_flight_is_named_and_not_those_after_it() {
    let mut script = three_kernels();
    fault(&mut script, 710);
    script.finds("sticky-error", "work on the GPU failed");
    was_running(&mut script, json!([{"kind": "kernel", "kernel": "index", "call_ns": 5}]));
    script.finds("sticky-error", "the kernel index failed with code 710: a device-side assert");
    let findings = script.report()["findings"].to_string();
    assert!(!findings.contains("gelu") && !findings.contains("CUDA_LAUNCH_BLOCKING"), "{findings}");
}

#[test]
fn of_two_kernels_in_flight_neither_is_accused() {
    let mut script = three_kernels();
    fault(&mut script, 700);
    let running = ["index", "norm"].map(|kernel| json!({"kind": "kernel", "kernel": kernel}));
    was_running(&mut script, running.into());
    script.finds("sticky-error", "work on the GPU failed");
    script.finds("sticky-error", "started and not ended: index, norm");
}

#[test]
fn blocking_launches_name_their_kernel_and_are_not_advised_again() {
    let mut script = started(json!({"CUDA_LAUNCH_BLOCKING": "1"}));
    script.launch("norm", "0x0", json!({})).launch("index", "0x0", json!({"code": 700}));
    script.finds("sticky-error", "the kernel index failed");
    assert!(!script.report()["findings"].to_string().contains("CUDA_LAUNCH_BLOCKING"));
}

#[test]
fn a_blocking_launch_proves_nothing_after_an_inferred_one() {
    let mut script = started(json!({"CUDA_LAUNCH_BLOCKING": "1"}));
    let options =
        json!({"mode": "host", "calls": "default", "images": "failed", "sample_returns": true});
    script.event(json!({
        "type": "start", "format": 1, "version": "0", "time": "", "kernel": "", "options": options,
    }));
    let inferred = json!({"dur_ns": null, "inferred_ns": 900, "launch": {"kernel": "index"}});
    script.call_with("cuLaunchKernel", json!({"f": "0xf", "hStream": "0x0"}), inferred);
    script.launch("norm", "0x0", json!({"code": 700}));
    let findings = script.report()["findings"].to_string();
    assert!(findings.contains("index") && !findings.contains("kernel norm"), "{findings}");
}

/// A graph of one kernel, with these arguments, that is replayed after `between`.
fn replayed(words: Value, between: impl Fn(&mut Script)) -> Script {
    let mut script = process();
    allocate(&mut script, ROWS, 64 << 20);
    script.call("cuStreamBeginCapture_v2", json!({"hStream": "0x5"}));
    launch_with(&mut script, 7_000_000, "0x5", words);
    script.call("cuStreamEndCapture", json!({"hStream": "0x5", "phGraph": "0x6"}));
    script.call("cuGraphInstantiateWithFlags", json!({"phGraphExec": "0x7", "hGraph": "0x6"}));
    script.call("cuMemFree_v2", json!({"dptr": ROWS}));
    between(&mut script);
    script.call("cuGraphLaunch", json!({"hGraph": "0x7", "hStream": "0x5"}));
    fault(&mut script, 700);
    script
}

#[track_caller]
fn assert_no_dangling(script: &Script) {
    script.finds("sticky-error", "which leaves the context unusable");
}

#[test]
fn a_graph_that_points_into_freed_memory_is_told() {
    let script = replayed(json!([null, "0x7f0000000100"]), |_| {});
    script.finds("sticky-error", "the graph's kernel scale_rows points into memory that was freed");
    script.finds("sticky-error", "argument 2: 0x7f0000000100, in 64 MiB of device memory");
}

#[test]
fn a_word_that_is_no_pointer_or_is_live_again_or_replaced_is_not_blamed() {
    assert_no_dangling(&replayed(json!([ROWS, null, ROWS]), |_| {}));
    assert_no_dangling(&replayed(json!([null, ROWS]), |script| allocate(script, ROWS, 4096)));
    assert_no_dangling(&replayed(json!([null, ROWS]), |script| {
        let args = json!({"hGraphExec": "0x7", "hNode": "0x8", "nodeParams": {"func": "0xf"}});
        script.call_with(
            "cuGraphExecKernelNodeSetParams_v2",
            args,
            json!({"node_kernel": SCALE_ROWS}),
        );
    }));
}

#[test]
fn a_launch_is_checked_for_freed_and_null_pointers() {
    let launched_with = |pointer: &str| {
        let mut script = three_kernels();
        allocate(&mut script, ROWS, 4096);
        script.call("cuMemFree_v2", json!({"dptr": ROWS}));
        launch_with(&mut script, 8_000_000_000, "0x0", json!(["0x0", pointer]));
        fault(&mut script, 700);
        let running = json!({"kind": "kernel", "kernel": SCALE_ROWS, "call_ns": 8_000_000_000u64});
        was_running(&mut script, json!([running]));
        script
    };
    launched_with(ROWS).finds("sticky-error", "; it points into memory that was freed");
    launched_with("0x0").finds("sticky-error", "its null pointers: argument 2\"");
}

#[test]
fn misaligned_and_far_reaching_pointers_of_the_only_kernel_are_shown() {
    let findings = |code, pointer: &str, bytes| {
        let mut script = process();
        allocate(&mut script, ROWS, bytes);
        launch_with(&mut script, 8_000_000_000, "0x0", json!(["0x3", pointer]));
        fault(&mut script, code);
        script.report()["findings"].to_string()
    };
    let (misaligned, far) = ("not aligned to 16 bytes: argument 2\"", "over 2 GiB: argument 2\"");
    assert!(findings(716, "0x7f0000000002", 4096).contains(misaligned));
    assert!(!findings(716, ROWS, 4096).contains("not aligned"));
    assert!(findings(716, ROWS, 4096).contains("make each row and each offset a multiple"));
    assert!(findings(700, ROWS, 3 << 30).contains(far));
    assert!(!findings(700, "0x7f0080000000", 3 << 30).contains("2 GiB"));

    let mut script = process();
    let frames = json!([{"function": "tsl::BFCAllocator::Extend", "library": "/lib/xla.so"}]);
    script.event(json!({"type": "stack", "id": 1, "frames": frames, "cut": false}));
    let pool = json!({"dptr": ROWS, "bytesize": 3_u64 << 30});
    script.call_with("cuMemAlloc_v2", pool, json!({"stack": 1}));
    launch_with(&mut script, 8_000_000_000, "0x0", json!(["0x3", ROWS]));
    fault(&mut script, 700);
    assert!(!script.report()["findings"].to_string().contains("2 GiB"));
}
