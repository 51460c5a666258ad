//! Failures in the libraries above the driver that are, or are not, the program's mistakes.

use super::process;
use crate::script::Script;
use serde_json::{Value, json};

fn upper<'a>(
    script: &'a mut Script,
    api: &str,
    name: &str,
    args: Value,
    code: i32,
) -> &'a mut Script {
    script.call_with(name, args, json!({"api": api, "code": code}))
}

/// Compiles a source without a name. With a log, that fails.
fn compile<'a>(script: &'a mut Script, program: &str, log: Option<&str>) -> &'a mut Script {
    upper(script, "nvrtc", "nvrtcCreateProgram", json!({"prog": program, "name": "0x0"}), 0);
    if let Some(text) = log {
        script.event(json!({"type": "log", "tid": 1, "source": "compiler", "text": text}));
    }
    let code = if log.is_some() { 6 } else { 0 };
    upper(script, "nvrtc", "nvrtcCompileProgram", json!({"prog": program}), code)
}

#[test]
fn another_source_without_a_name_makes_nothing_good() {
    let mut script = process();
    compile(&mut script, "0xa", Some("default_program(1): error: expected an expression"));
    compile(&mut script, "0xb", None).finds("compile-error", "expected an expression");
}

#[test]
fn a_failure_that_is_a_question_gives_no_finding() {
    let stop = "a.cu(9): catastrophic error: cannot open source file \"__JITIFY_STOP_COMPILATION\"";
    compile(&mut process(), "0xa", Some(stop)).finds("none", "");
}

fn with_driver() -> Script {
    let mut script = process();
    let library = json!({
        "type": "library", "api": "cuda", "path": "/libcuda.so.1", "late": false, "stub": false,
    });
    script.event(library);
    script
}

#[test]
fn the_runtime_is_not_blamed_for_what_the_driver_may_have_said() {
    let refused = |script: &mut Script, code| {
        upper(script, "cudart", "cudaMalloc", json!({"size": 64}), code);
    };
    let mut script = with_driver();
    refused(&mut script, 2);
    script.finds("runtime-refusal", "");
    let loss = json!({"type": "lost", "from_ns": 0, "count": 1, "class": "memory"});
    script.event(loss).finds("none", "");

    let mut script = with_driver();
    refused(&mut script, 700);
    script.finds("none", "");
}

#[test]
fn a_refusal_that_is_reported_only_after_further_calls_is_said_to_have_been_pending() {
    let findings = |names: [&str; 2]| {
        let mut script = with_driver();
        upper(&mut script, "cudart", "cudaGetDeviceProperties", json!({"device": 100}), 101);
        for name in names {
            let code = if name == "cudaGetLastError" { 101 } else { 0 };
            upper(&mut script, "cudart", name, json!({}), code);
        }
        script.report()["findings"].to_string()
    };
    assert!(findings(["cudaGetDeviceCount", "cudaGetLastError"]).contains("stays pending"));
    assert!(!findings(["cudaGetLastError", "cudaGetDeviceCount"]).contains("stays pending"));
}

#[test]
fn nccls_last_warning_names_a_full_dev_shm() {
    let text = "Error while creating shared memory segment /dev/shm/nccl-lkVskZ (size 34210176), \
                error: No space left on device (28)";
    let mut script = process();
    script.event(json!({"type": "log", "tid": 1, "source": "collective", "text": text}));
    upper(&mut script, "nccl", "ncclAllReduce", json!({"comm": "0xc0"}), 2);
    script.finds("collective-failed", "/dev/shm has no room");
    script.finds("collective-failed", "size 34210176");
}

#[test]
fn a_failed_collective_is_one_finding_and_follows_from_a_fault() {
    let reduce = |script: &mut Script, code| {
        upper(script, "nccl", "ncclAllReduce", json!({"comm": "0xc0"}), code);
        upper(script, "nccl", "ncclGroupEnd", json!({}), code);
    };
    for (code, verdicts, words) in [
        (2, "collective-failed", "/dev/shm"),
        (6, "collective-failed", "and 1 failure that followed (ncclGroupEnd)"),
        (7, "none", ""),
    ] {
        let mut script = process();
        reduce(&mut script, code);
        script.finds(verdicts, words);
    }
    let mut script = process();
    script.fail("cuCtxSynchronize", json!({}), 700);
    reduce(&mut script, 1);
    script.finds("sticky-error", "ncclAllReduce");
}

#[test]
fn a_collective_library_is_not_blamed_for_the_driver_or_for_what_was_made_good() {
    fn nccl<'a>(script: &'a mut Script, name: &str, code: i32) -> &'a mut Script {
        upper(script, "nccl", name, json!({"comm": "0xc0"}), code)
    }
    nccl(&mut process(), "ncclCommDestroy", 1).finds("none", "");
    let retried = "ncclCommRegister";
    nccl(nccl(&mut process(), retried, 2), retried, 0).finds("note:collective-failed", "");
    nccl(process().fail("cuInit", json!({}), 100), "ncclAllReduce", 1).finds("no-device", "");

    let mut script = Script::default();
    script.event(json!({
        "type": "library", "api": "cuda", "path": "/libcuda.so", "late": false, "stub": true,
    }));
    nccl(&mut script, "ncclAllReduce", 1).finds("collective-failed stub-driver", "");
}

#[test]
fn two_ranks_on_one_gpu_are_named() {
    let findings = |second_id: &str| {
        let mut script = process();
        for (rank, id) in [(0, "5e"), (1, second_id)] {
            let args = json!({"nranks": 2, "commId": id, "rank": rank});
            let more = json!({"api": "nccl", "pid": 1 + rank, "tid": 1 + rank, "code": 5});
            script.call_with("ncclCommInitRank", args, more);
        }
        script.report()["findings"].to_string()
    };
    assert!(findings("5e").contains("refused rank 0, which is on the same GPU as rank 1"));
    assert!(!findings("6f").contains("the same GPU"));
}

#[test]
fn a_driver_that_cannot_start_gets_the_usual_cause() {
    for (code, words) in [(802, "nvidia-fabricmanager"), (999, "nvidia_uvm"), (46, "compute mode")]
    {
        process().fail("cuInit", json!({"Flags": 0}), code).finds("call-failed", words);
    }
}

#[test]
fn a_library_that_xlas_pool_starves_is_told_from_the_pool_itself() {
    let fix = |stack: u64| {
        let mut script = process();
        for (id, function) in [(1, "tsl::BFCAllocator::Extend"), (2, "cublasCreate_v2")] {
            let frames = json!([{"function": function, "library": "/lib/other.so"}]);
            script.event(json!({"type": "stack", "id": id, "frames": frames, "cut": false}));
        }
        let pool = json!({"dptr": "0x7f0000000000", "bytesize": 3_u64 << 30});
        script.call_with("cuMemAlloc_v2", pool, json!({"stack": 1}));
        let all = 4_u64 << 30;
        let device = json!({"index": 0, "total_bytes": all, "used_bytes": all, "others": []});
        script.event(json!({"type": "sample", "rss_bytes": 1, "devices": [device]}));
        let failed = json!({"stack": stack, "code": 2});
        script.call_with("cuMemAlloc_v2", json!({"bytesize": 1 << 20}), failed);
        script.report()["findings"][0]["fix"].to_string()
    };
    assert!(fix(2).contains("XLA_PYTHON_CLIENT_PREALLOCATE=false"), "{}", fix(2));
    assert!(fix(1).contains("smaller batches"), "{}", fix(1));
}
