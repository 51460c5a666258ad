//! Two ranks on the stand-in NCCL, acted out by `programs/nccl/ranks.c`.

use crate::common::{assert_follows_schema, assert_has, column, gputrace, in_tests, run, verdicts};
use crate::rig::*;
use serde_json::json;

tests![
    collectives_are_counted_apart_and_own_their_launches,
    ranks_in_different_collectives_are_shown_with_their_lines,
    calls_in_progress_leave_the_holds_for_a_real_failure,
    a_rank_that_does_not_come_is_named,
    a_late_attach_reads_which_rank_each_process_is,
    a_dump_finds_ranks_that_went_into_different_collectives_before_it,
    a_program_that_only_loads_nccl_shows_no_sign_of_it,
    an_nccl_inside_pytorch_is_traced_if_it_has_symbols,
];

fn scene(name: &str) -> Traced {
    trace(&command_line("ranks", name))
}

fn collectives_are_counted_apart_and_own_their_launches() -> Outcome {
    let traced = scene("one-refused");
    assert_follows_schema("report", [&traced.report]);
    assert_eq!(verdicts(&traced.report), "collective-failed collective-failed");
    assert_has(&traced.report["findings"].to_string(), "ncclAllReduce failed with ncclInvalidArg");
    assert_has(&traced.report["findings"].to_string(), "last warning: AllReduce : invalid type 12");
    let ranks = &traced.report["communicators"][0]["ranks"];
    assert_eq!(column(ranks, "rank"), json!([0, 1]));
    assert_eq!(column(ranks, "collectives"), json!([3, 3]));
    assert_eq!(column(ranks, "counted_from_start"), json!([true, true]));
    assert_eq!(column(&ranks[1]["operations"], "bytes"), json!([8192, 32]));
    assert!(!traced.process()["calls"].to_string().contains("nccl"));
    assert_has(&traced.process()["collective_calls"].to_string(), r#"{"ncclInvalidArgument":1}"#);

    let calls = traced.of_type("call");
    let launches = traced.calls("cuLaunchKernel");
    let own = launches.iter().filter(|launch| launch["pid"] == ranks[0]["pid"]);
    let parents: Vec<_> = own
        .filter_map(|launch| calls.iter().find(|call| call["ts_ns"] == launch["parent_ns"]))
        .map(|parent| &parent["name"])
        .collect();
    assert_eq!(parents, ["ncclAllReduce", "ncclGroupEnd"]);
    Ok(())
}

fn ranks_in_different_collectives_are_shown_with_their_lines() -> Outcome {
    let report = scene("different").report;
    assert_eq!(verdicts(&report), "collective-mismatch");
    let finding = &report["findings"][0];
    assert_has(&finding["message"].to_string(), "collective 2: rank 1 called Broadcast of 1024");
    assert_has(&finding["evidence"][0].to_string(), "ranks.c:14");
    Ok(())
}

/// Rank 1's communicator is non-blocking.
fn calls_in_progress_leave_the_holds_for_a_real_failure() -> Outcome {
    let findings = scene("refused-late").report["findings"].to_string();
    assert_eq!(findings.matches("invalid type 12").count(), 2, "{findings}");
    Ok(())
}

fn a_rank_that_does_not_come_is_named() -> Outcome {
    let report = scene("absent").report;
    assert_eq!(verdicts(&report), "warning:collective-mismatch");
    assert_has(&report["findings"].to_string(), "rank 1 has not arrived at collective 2");
    Ok(())
}

fn a_late_attach_reads_which_rank_each_process_is() -> Outcome {
    let mut target = Running::until_ready(&command_line("ranks", "late"));
    let attached = Attached::to(&target, &[]);
    target.go_on();
    target.finish().ok();
    let traced = attached.finish();
    assert_follows_schema("event", traced.of_type("communicator"));
    assert_eq!(column(&traced.report["communicators"], "size"), json!([2]));
    let ranks = &traced.report["communicators"][0]["ranks"];
    assert_eq!(column(ranks, "rank"), json!([0, 1]));
    assert_eq!(column(ranks, "counted_from_start"), json!([false, false]));
    Ok(())
}

fn a_dump_finds_ranks_that_went_into_different_collectives_before_it() -> Outcome {
    let mut target = Running::until_ready(&command_line("ranks", "different-and-stuck"));
    let report =
        run(gputrace().args(["dump", "--json", "-p", &target.pid().to_string()])).ok().json();
    target.go_on();
    target.finish().ok();
    assert_follows_schema("report", [&report]);
    assert_eq!(column(&report["communicators"][0]["ranks"], "launched"), json!([2, 2]));
    let finding = report["findings"][0].to_string();
    assert_has(&finding, "rank 1 launched 1 Broadcast, but rank 0 1 AllReduce");
    assert_has(&finding, "in await_line");
    Ok(())
}

fn a_program_that_only_loads_nccl_shows_no_sign_of_it() -> Outcome {
    let traced = scene("unused");
    assert_eq!(traced.call_names(), ["cuInit"]);
    assert!(!traced.report.to_string().contains("nccl"), "{}", traced.report);
    Ok(())
}

fn an_nccl_inside_pytorch_is_traced_if_it_has_symbols() -> Outcome {
    let sources = ["ranks", "stand_in"].map(|name| in_tests(&format!("programs/nccl/{name}.c")));
    let driver = built("stand-in/libcuda.so.1");
    let only_entry = scratch().join("exports");
    std::fs::write(&only_entry, "{ global: run_ranks; local: *; };").unwrap();
    let hide = format!("-Wl,--version-script={}", only_entry.display());
    let builds = [(vec![], true), (vec![hide.as_str()], true), (vec![hide.as_str(), "-s"], false)];
    for (mut options, is_traced) in builds {
        options.extend(["-shared", "-fPIC", "-pthread", "-Dmain=run_ranks"]);
        options.extend(sources.iter().chain([&driver]).map(|path| path.to_str().unwrap()));
        let framework = compile("libtorch_cuda.so", "", &options);
        let source = "int run_ranks(int, char **);
            int main(int count, char **words) { return run_ranks(count, words); }";
        let libraries = [&framework, &driver].map(|path| path.to_str().unwrap());
        let program = compile("job", source, &libraries);
        let traced = trace(&[program.to_str().unwrap(), "different"]);
        let expected = if is_traced { "collective-mismatch" } else { "none" };
        assert_eq!(verdicts(&traced.report), expected, "{options:?}");
    }
    Ok(())
}
