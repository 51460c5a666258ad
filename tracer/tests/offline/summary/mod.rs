//! The summary that a person reads: its size, its groups of processes, and its kernel names.

mod verdict;

use crate::common::*;
use crate::edited::{Folder, invoke};
use crate::script::Script;
use gputrace::output::names::Names;
use gputrace::text::readable;
use serde_json::json;
use std::collections::BTreeSet;
use std::path::PathBuf;

fn real_recordings() -> Vec<PathBuf> {
    let entries = std::fs::read_dir(in_tests("fixtures/recordings")).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

fn text(script: &Script, options: &[&str]) -> String {
    invoke(&[&["report", &script.write(&Folder::new())], options].concat()).ok().stdout
}

#[track_caller]
fn assert_fits(summary: &str) {
    let is_finding =
        |line: &&str| ["error[", "warning[", "note["].iter().any(|it| line.starts_with(it));
    let lines: Vec<_> = summary.lines().take_while(|line| !is_finding(line)).collect();
    assert!(lines.join("\n").trim_end().lines().count() <= 45, "{summary}");
    assert!(lines.iter().all(|line| line.chars().count() <= 120), "{summary}");
}

#[test]
fn real_jobs_fit_on_a_screen_and_the_full_report_has_the_rest() {
    for recording in real_recordings() {
        assert_fits(&run(gputrace().arg("report").arg(recording)).ok().stdout);
    }
    let train = in_tests("fixtures/recordings/train.jsonl.zst");
    insta::assert_snapshot!(run(gputrace().arg("report").arg(&train)).ok().stdout);
    let full = run(gputrace().args(["report", "--full"]).arg(&train)).ok().stdout;
    let process = &report(&train)["processes"][0];
    for call in process["calls"].as_array().unwrap() {
        assert_has(&full, call["name"].as_str().unwrap());
    }
    for words in ["blocked on", "load time", "allocated from", "unaccounted"] {
        assert_has(&full, words);
    }
}

#[test]
fn real_kernels_keep_their_operation_and_differ_at_any_width() {
    let mut symbols = BTreeSet::new();
    for recording in real_recordings() {
        let report = run(gputrace().args(["report", "--json"]).arg(recording)).ok().json();
        for process in report["processes"].as_array().unwrap() {
            let kernels = process["kernels"].as_array().unwrap();
            symbols.extend(kernels.iter().filter_map(|it| it["symbol"].as_str().map(String::from)));
        }
    }
    let mut names = Names::default();
    let all: Vec<_> = symbols.iter().map(|symbol| names.get(Some(&symbol.into()))).collect();
    for width in [30, 60, 90] {
        let labels: BTreeSet<_> = all.iter().map(|it| names.labels().fit(it, width)).collect();
        assert_eq!(labels.len(), symbols.len());
    }
    for (part, operation) in [
        ("silu_backward_kernel", "silu_backward<float> ["),
        ("CUDAFunctor_addIf", "add<float> ["),
        ("Conv2dWgrad", "Conv2dWgrad<tfloat32_t> ["),
        ("xmma_wgrad_indexed_implicit_gemm_f32", "sm90_xmma_wgrad"),
    ] {
        let name = readable(symbols.iter().find(|it| it.contains(part)).unwrap());
        assert!(name.starts_with(operation), "{name}");
    }
}

/// A process that runs `train.py`, launches so many kernels, and exits.
fn add_process(script: &mut Script, pid: u32, rank: u32, launches: u32) {
    let command = ["python", "train.py", &format!("--local-rank={rank}")];
    let about = |change: &str| json!({"type": "process", "pid": pid, "change": change, "command": command, "rank": rank});
    script.event(about("attach"));
    script.call_with("cuDriverGetVersion", json!({}), json!({"pid": pid}));
    for index in 0..launches {
        let launch = json!({"kernel": format!("k{}", index % 30)});
        script.call_with("cuLaunchKernel", json!({}), json!({"pid": pid, "launch": launch}));
    }
    let mut exit = about("exit");
    exit["exit_status"] = 0.into();
    script.event(exit);
}

#[test]
fn ranks_and_workers_are_grouped_and_the_odd_rank_stands_out() {
    let mut script = Script::default();
    for rank in 0..64 {
        add_process(&mut script, 100 + rank, rank, if rank == 5 { 20 } else { 130 + rank % 3 });
        for worker in 0..4 {
            add_process(&mut script, 1000 + 4 * rank + worker, rank, 0);
        }
    }
    let summary = text(&script, &[]);
    assert_fits(&summary);
    assert_has(&summary, "63 processes, ranks 0-4, 6-63: python train.py");
    assert_has(&summary, "alike: launches 130 to 132");
    assert_has(&summary, "(rank 5, exited with 0)\n  STANDS OUT: launches 20 (the others: 131)");
    assert_has(&summary, "256 processes");
    assert_eq!(text(&script, &["--full"]).matches("\nprocess ").count(), 320);
}

#[test]
fn a_long_note_is_wrapped_between_its_clauses() {
    let clause = "the library could not be probed in time, so that calls may have been missed";
    let long = [clause; 3].join("; ");
    let mut script = Script::default();
    script.event(json!({"type": "notice", "message": long}));
    script.event(json!({"type": "notice", "message": "x".repeat(400)}));
    let summary = text(&script, &[]);
    assert_fits(&summary);
    assert_eq!(summary.matches(clause).count(), 3, "{summary}");
    assert!(summary.matches('x').count() >= 400, "{summary}");
}

#[test]
fn calls_after_the_shutdown_are_noted_only_if_the_program_fails() {
    for (exit_status, verdicts) in [(0, "none"), (1, "note:call-failed")] {
        let mut script = Script::default();
        script.event(json!({"type": "process", "change": "attach"}));
        script.fail("cuDevicePrimaryCtxRelease", json!({"dev": 0}), 4);
        script.fail("cuLibraryUnload", json!({"library": "0x1"}), 4);
        script.event(json!({"type": "process", "change": "exit", "exit_status": exit_status}));
        script.finds(verdicts, "");
    }
}
