//! Ranks that are compared within a recording and across several.

mod job;

use crate::common::{assert_follows_schema, assert_has, column, in_tests, report, verdicts};
use crate::edited::{Folder, invoke};
use gputrace::metrics::{Fleet, Limits};
use job::{Job, MS, Rank};
use serde_json::{Value, json};

#[track_caller]
fn finds(job: &Job, expected: &str, words: &str) -> Value {
    let report = job.report();
    assert_eq!(verdicts(&report), expected, "{:#}", report["findings"]);
    assert_has(&report["findings"].to_string(), words);
    report
}

/// Ranks that have taken three steps together.
fn warm(size: u32) -> Job {
    let mut job = Job::from_start(size);
    job.steps(3, |_| 0);
    job
}

#[test]
fn a_healthy_job_has_figures_and_no_finding() {
    let mut job = Job::from_start(4);
    job.steps(40, |rank| u64::from(rank) * MS / 2);
    let report = finds(&job, "none", "");
    assert_follows_schema("report", [&report]);
    let ranks = &report["communicators"][0]["ranks"];
    assert_eq!(column(ranks, "late_ns"), json!([0, 0, MS / 2, MS]));
    let operations =
        json!([{"name": "AllReduce", "count": 40, "bytes": 40 * 4096, "total_ns": 40_000}]);
    assert_eq!(ranks[3]["operations"], operations);
}

#[test]
fn ranks_must_agree_on_the_operation_count_type_and_operator() {
    let changes = [
        ("ncclAllGather", json!({"sendcount": 1024}), "rank 1 called AllGather of 1024"),
        ("ncclAllReduce", json!({"count": 1000}), "rank 1 called AllReduce of 1000"),
        (
            "ncclAllReduce",
            json!({"datatype": "ncclInt32"}),
            "1024 ncclInt32 with ncclSum, but ranks 0, 2",
        ),
        ("ncclAllReduce", json!({"op": "ncclMax"}), "ncclMax"),
    ];
    for (name, args, words) in changes {
        let mut job = warm(3);
        job.ranks[0].all_reduce();
        job.ranks[1].call(name, args);
        job.ranks[2].all_reduce();
        let report = finds(&job, "collective-mismatch", words);
        assert_eq!(column(&report["processes"], "rules")[1][0]["rule"], "collective-mismatch");
    }
}

#[test]
fn what_nccl_treats_alike_is_no_disagreement() {
    let mut job = warm(2);
    job.ranks[0].call("ncclAllReduce", json!({"count": 0}));
    job.ranks[0].call("ncclBcast", json!({"root": 0}));
    job.ranks[1].call("ncclBroadcast", json!({"root": 0, "count": 4096, "datatype": "ncclInt8"}));
    job.ranks[0].call("ncclSend", json!({"peer": 1}));
    job.ranks[1].call("ncclRecv", json!({"peer": 0}));
    job.pass(5000);
    finds(&job, "none", "");
}

#[test]
fn an_old_disagreement_is_remembered() {
    let mut job = warm(2);
    job.ranks[0].all_reduce();
    job.ranks[1].call("ncclAllReduce", json!({"count": 7}));
    job.steps(1100, |_| 0);
    finds(&job, "collective-mismatch", "disagreed on a collective before number 81");
}

#[test]
fn a_missing_rank_is_shown_where_it_is() {
    let mut job = warm(2);
    job.ranks[0].all_reduce();
    job.ranks[1].idle_at("load_batch", 88);
    job.pass(1000);
    finds(&job, "none", "");
    job.pass(4000);
    let report =
        finds(&job, "warning:collective-mismatch", "rank 1 has not arrived at collective 4");
    assert_has(&report["findings"][0]["evidence"].to_string(), "data.py:88");
}

#[test]
fn a_rank_that_exited_is_an_error() {
    let mut job = warm(2);
    job.ranks[0].all_reduce();
    job.ranks[1].event(json!({"type": "process", "change": "exit", "exit_status": 3}));
    job.pass(5000);
    finds(&job, "collective-mismatch", "instead it: exited with");
}

#[test]
fn a_rank_inside_its_call_has_arrived_once() {
    let mut job = warm(2);
    let entered_ns = job.ranks[0].now_ns;
    job.ranks[0].call_with(
        "ncclAllReduce",
        json!({}),
        json!({"type": "open", "dur_ns": null, "code": null}),
    );
    job.pass(5000);
    finds(&job, "warning:collective-mismatch", "rank 1 has not arrived");
    job.ranks[1].all_reduce();
    job.ranks[0].call_with("ncclAllReduce", json!({}), json!({"ts_ns": entered_ns}));
    job.pass(5000);
    finds(&job, "none", "");
}

#[test]
fn a_count_that_may_be_short_accuses_nobody() {
    let mut lossy = warm(2);
    lossy.ranks[1].event(json!({"type": "lost", "from_ns": 0, "count": 1, "class": "collective"}));
    lossy.ranks[0].all_reduce();
    lossy.pass(5000);
    finds(&lossy, "none", "");

    let mut ended_first = warm(2);
    ended_first.ranks[0].all_reduce();
    ended_first.ranks[0].now_ns += 5000 * MS;
    finds(&ended_first, "none", "");

    let mut given_twice = warm(2);
    given_twice.ranks.push(given_twice.ranks[0].clone());
    given_twice.ranks[0].all_reduce();
    given_twice.pass(5000);
    assert_eq!(finds(&given_twice, "none", "")["communicators"][0]["ambiguous"], true);
}

#[test]
fn a_slow_rank_is_named_and_a_wrong_clock_is_not() {
    let mut job = Job::from_start(3);
    job.steps(40, |rank| if rank == 2 { 20 * MS } else { 0 });
    finds(&job, "warning:straggler-rank", "rank 2 calls its collectives 20");

    let mut job = Job::from_start(3);
    job.steps(40, |_| 0);
    job.ranks[2].clock_ms = 20;
    finds(&job, "none", "");
}

#[test]
fn a_rank_that_is_only_released_late_gets_no_warning() {
    let mut job = Job::from_start(2);
    job.ranks[1].host = job.ranks[0].host.clone();
    for _ in 0..40 {
        for rank in &mut job.ranks {
            rank.now_ns += 10 * MS;
            rank.all_reduce();
        }
        let end_ns = job.ranks[1].now_ns + MS;
        job.ranks[0].wait_until(end_ns);
        job.ranks[1].wait_until(end_ns + 12 * MS);
    }
    finds(&job, "note:straggler-rank", "rank 1 calls its collectives 12");
}

#[test]
fn counts_that_began_mid_run_are_matched_by_their_waits() {
    let mut job = Job::mid_run(2);
    job.ranks[0].all_reduce();
    job.ranks[0].wait_until(MS);
    job.pass(1);
    job.steps(40, |rank| u64::from(rank) * 20 * MS);
    job.pass(5000);
    finds(&job, "warning:straggler-rank", "rank 1 calls its collectives 20");
}

#[test]
fn mid_run_a_mismatch_rests_on_who_waits() {
    let mut job = Job::mid_run(2);
    job.steps(3, |_| 0);
    job.ranks[0].all_reduce();
    job.ranks[0].hang();
    job.pass(5000);
    let expected = "warning:collective-mismatch warning:stalled-call";
    finds(&job, expected, "rank 1 has probably not arrived");
    job.ranks[1].call("ncclAllGather", json!({"sendcount": 5}));
    job.ranks[1].hang();
    job.pass(5000);
    finds(&job, &format!("{expected} warning:stalled-call"), "stuck after different collectives");
}

const WAIT: Option<&str> = Some("cuCtxSynchronize");

/// Three ranks that are looked at twice. Each is in a call or not, and has counts as for `look`.
fn stuck_before_the_attach(ranks: [(Option<&str>, u64, u64); 3]) -> Job {
    let mut job = Job::mid_run(3);
    for rank in &mut job.ranks {
        rank.event(json!({
            "type": "library", "api": "cuda", "path": "/lib/libcuda.so.1", "late": true, "stub": false,
        }));
    }
    for _ in 0..2 {
        job.pass(2100);
        for (rank, (call, all_reduce, reduce)) in job.ranks.iter_mut().zip(ranks) {
            rank.look(call, all_reduce, reduce);
        }
    }
    job
}

fn mismatch(job: &Job) -> Option<String> {
    let report = job.report();
    let mut findings = report["findings"].as_array().unwrap().iter();
    findings.find(|it| it["rule"] == "collective-mismatch").map(|it| it.to_string())
}

#[test]
fn the_librarys_counts_name_the_odd_rank_of_a_job_that_was_already_stuck() {
    let different = stuck_before_the_attach([(WAIT, 61, 0), (WAIT, 60, 1), (WAIT, 61, 0)]);
    let finding = mismatch(&different).unwrap();
    assert_has(&finding, "rank 1 launched 1 Reduce, but ranks 0, 2 1 AllReduce");
    assert_has(&finding, "has been in cuCtxSynchronize for 2.1s");

    let three_ways = stuck_before_the_attach([(WAIT, 60, 1), (WAIT, 61, 0), (WAIT, 62, 0)]);
    assert_has(&mismatch(&three_ways).unwrap(), "collectives: rank 0 launched 1 Reduce, but");

    let absent = stuck_before_the_attach([(WAIT, 61, 0), (WAIT, 61, 0), (None, 60, 0)]);
    assert_has(
        &mismatch(&absent).unwrap(),
        "rank 2 has not arrived at 1 AllReduce, which ranks 0, 1",
    );
}

#[test]
fn real_ranks_in_different_collectives_are_told_apart_by_a_dump() {
    let report = report(&in_tests("fixtures/recordings/ranks-dumped.jsonl.zst"));
    let finding = report["findings"][0].to_string();
    assert_has(&finding, "rank 1 launched 1 Reduce, but rank 0 1 AllReduce");
    assert_has(&finding, "at ranks.py:48 in train");
}

#[test]
fn the_librarys_counts_accuse_nobody_in_a_job_that_may_be_going_on() {
    let in_step = [(WAIT, 61, 0); 3];
    assert_eq!(mismatch(&stuck_before_the_attach(in_step)), None);
    let nobody_waits = [(None, 61, 0), (None, 61, 0), (None, 60, 0)];
    assert_eq!(mismatch(&stuck_before_the_attach(nobody_waits)), None);

    let all_wait = [(WAIT, 61, 0), (WAIT, 61, 0), (WAIT, 60, 0)];
    assert_eq!(mismatch(&stuck_before_the_attach(all_wait)), None);

    let one_behind = [(WAIT, 61, 0), (WAIT, 61, 0), (None, 60, 0)];
    let mut came_after_all = stuck_before_the_attach(one_behind);
    came_after_all.ranks[2].all_reduce();
    assert_eq!(mismatch(&came_after_all), None);
    let mut dumped_earlier = stuck_before_the_attach(one_behind);
    dumped_earlier.ranks[..2].iter_mut().for_each(|rank| rank.clock_ms = 900);
    assert_eq!(mismatch(&dumped_earlier), None);
}

#[test]
fn a_communicator_that_is_read_while_it_is_being_made_is_still_compared() {
    let mut job = Job::from_start(2);
    for rank in &mut job.ranks {
        let launched = json!({"broadcast": 0, "reduce": 0, "all_gather": 0, "reduce_scatter": 0, "all_reduce": 0});
        let mut described = json!({
            "type": "communicator", "api": "nccl", "handle": "0xd0", "id": "0xabcd",
            "rank": rank.number, "size": 2, "launched": launched,
        });
        rank.event(described.clone());
        let args = json!({"comm": "0xd0", "nranks": 2, "commId": "77", "rank": rank.number});
        rank.call("ncclCommInitRank", args);
        described["launched"] = Value::Null;
        rank.event(described);
    }
    job.ranks[0].call("ncclAllReduce", json!({"comm": "0xd0"}));
    job.ranks[1].call("ncclAllReduce", json!({"comm": "0xd0", "op": "ncclMax"}));
    finds(&job, "collective-mismatch", "ranks disagree on collective 1");
}

#[test]
fn redact_removes_the_hosts_in_nccls_warnings_and_keeps_their_cause() {
    let redacted = |warning: &str| {
        let mut rank = Job::from_start(1).ranks.remove(0);
        rank.event(json!({"type": "log", "tid": 100, "source": "collective", "text": warning}));
        rank.call_with("ncclAllReduce", json!({}), json!({"code": 2}));
        let folder = Folder::new();
        let output = folder.path("out.jsonl");
        invoke(&["redact", &folder.write("in.jsonl", rank.recording()), "-o", &output]).ok();
        report(output.as_ref()).to_string() + &std::fs::read_to_string(output).unwrap()
    };
    assert!(!redacted("Connection closed by remote peer node7.example<4321>").contains("node7"));
    assert_has(&redacted("segment /dev/shm/nccl-a: No space left on device"), "has no room");
}

#[test]
fn a_thousand_ranks_fit_a_screen() {
    let mut job = warm(1000);
    for rank in job.ranks.iter_mut().filter(|rank| rank.number != 617) {
        rank.all_reduce();
        rank.hang();
    }
    job.pass(60_000);
    let folder = Folder::new();
    let recordings: String = job.ranks.iter().map(Rank::recording).collect();
    let text = invoke(&["report", &folder.write("all.jsonl", recordings)]).ok().stdout;
    assert_has(&text, "rank 617 has not arrived at collective 4");
    assert!(text.lines().count() <= 45, "{text}");
}

#[test]
fn redacted_ranks_still_belong_together() {
    let mut job = warm(2);
    job.ranks[0].all_reduce();
    job.ranks[1].call("ncclAllReduce", json!({"op": "ncclMax"}));
    let folder = Folder::new();
    let redacted = job.ranks.iter().map(|rank| {
        let output = folder.path(&format!("{}.jsonl", rank.number));
        invoke(&["redact", &folder.write("rank.jsonl", rank.recording()), "-o", &output]).ok();
        std::fs::read_to_string(output).unwrap()
    });
    let redacted: String = redacted.collect();
    assert!(!redacted.contains(job::UNIQUE_ID));
    let text = invoke(&["report", &folder.write("all.jsonl", redacted)]).ok().stdout;
    assert_has(&text, "rank 1 called AllReduce of 1024 ncclFloat32 with ncclMax");
}

#[test]
fn serve_has_a_position_only_if_all_were_counted() {
    let page = |mut job: Job| {
        job.steps(3, |_| 0);
        let mut fleet = Fleet::new(Limits { kernels: 1, linger: Default::default() });
        for line in job.ranks[1].recording().lines() {
            fleet.apply(serde_json::from_str(line).unwrap());
        }
        fleet.render()
    };
    let whole = page(Job::from_start(2));
    let position = whole.lines().find(|line| line.starts_with("gputrace_collective_position{"));
    assert!(position.unwrap().ends_with(r#"communicator_rank="1"} 3"#), "{whole}");
    let late = page(Job::mid_run(2));
    assert_has(&late, r#"communicator="0xabcd",communicator_rank="1"} 3"#);
    assert!(!late.contains("collective_position"));
}

#[test]
fn ranks_that_keep_cut_at_different_calls_are_compared_only_by_what_is_known() {
    use crate::common::{cut, parsed};
    use gputrace::event::Event;
    use gputrace::model::Model;
    use gputrace::output::report::Report;

    let rules = |job: &Job, has_state: bool| {
        let reports = job.ranks.iter().map(|rank| {
            let whole = parsed(std::io::Cursor::new(rank.recording()));
            let mut kept = cut(&whole, 4 + 2 * rank.number as usize);
            kept.retain(|event| has_state || !matches!(event, Event::State(_)));
            let mut model = Model::default();
            kept.iter().for_each(|event| model.apply(event));
            assert_eq!(model.lost.contains_key("collective"), !has_state);
            Report::of(&model)
        });
        verdicts(&json!(Report::merged(reports.collect()).unwrap()))
    };
    let mut job = warm(3);
    job.ranks.iter_mut().for_each(Rank::all_reduce);
    assert_eq!([rules(&job, true), rules(&job, false)], ["none", "none"]);
    for rank in &mut job.ranks {
        rank.call("ncclAllReduce", json!({"count": 1000 + rank.number / 2}));
    }
    assert_eq!([rules(&job, true), rules(&job, false)], ["collective-mismatch", "none"]);
}
