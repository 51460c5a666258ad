use super::*;
use crate::event::{Finding, Reader};
use crate::model::Model;
use serde_json::{Value, json};
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

fn event(json: Value) -> Event {
    serde_json::from_value(json).unwrap()
}

pub(super) fn start() -> Event {
    let options = json!({"mode": "host", "calls": "default", "images": "none"});
    event(
        json!({"type": "start", "format": 1, "version": "0", "time": "", "kernel": "", "options": options}),
    )
}

pub(super) fn process(pid: u32, change: &str, exit_status: Option<i32>) -> Event {
    event(
        json!({"type": "process", "ts_ns": 0, "pid": pid, "change": change, "exit_status": exit_status}),
    )
}

/// The `number`th call. Its arguments hardly compress.
pub(super) fn call(pid: u32, number: u64) -> Event {
    let noise = (0..16).scan(number, |state, _| {
        *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1) ^ *state >> 29;
        Some(format!("{state:x}"))
    });
    event(json!({
        "type": "call", "ts_ns": number, "dur_ns": 1, "pid": pid, "tid": pid, "api": "cuda",
        "name": "cuCtxSynchronize", "args": {"noise": noise.collect::<String>()}, "code": 0,
    }))
}

/// The model of a recording, and the times of its calls.
pub(super) fn read(path: &Path) -> (Model, Vec<u64>) {
    let mut model = Model::default();
    let mut times = Vec::new();
    for event in Reader::new(File::open(path).unwrap()).unwrap().map(Result::unwrap) {
        model.apply(&event);
        if let Event::Call(call) = event {
            times.push(call.ts_ns);
        }
    }
    (model, times)
}

fn calls_of(model: &Model) -> u64 {
    model.processes().flat_map(|it| it.calls.values()).map(|it| it.count).sum()
}

pub(super) fn names_in(folder: PathBuf) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|it| it.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

#[test]
fn at_every_moment_the_file_is_near_its_size_and_accounts_for_every_call() {
    for name in ["run.jsonl", "run.jsonl.zst"] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(name);
        fs::write(&path, "earlier").unwrap();
        fs::set_permissions(&path, PermissionsExt::from_mode(0o640)).unwrap();
        let mut file = ReservedKept::open(&path, MIN_SIZE).unwrap().commit().unwrap();
        let mut lines = Lines::default();
        lines.push(&start()).unwrap();
        for number in 1..=3000 {
            lines.push(&call(1, number)).unwrap();
            if number % 10 == 0 {
                file.write(&std::mem::take(&mut lines.text)).unwrap();
            }
            if number % 250 == 0 {
                file.flush().unwrap();
                let (model, times) = read(&path);
                assert_eq!(calls_of(&model), number);
                assert_eq!(times, Vec::from_iter(times[0]..=number));
                let bytes = fs::metadata(&path).unwrap().len();
                let least = if times[0] > 1 { MIN_SIZE / 4 * 3 } else { 0 };
                assert!((least..MIN_SIZE * 7 / 4).contains(&bytes), "{bytes}");
            }
        }
        file.finish().unwrap();
        assert_eq!(names_in(folder.path().into()), [name]);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o640);
    }
}

#[test]
fn a_reserved_path_is_unchanged_until_the_capture_starts() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.jsonl");
    fs::write(&path, "earlier").unwrap();
    drop(ReservedKept::open(&path, MIN_SIZE).unwrap());
    assert_eq!(fs::read_to_string(&path).unwrap(), "earlier");
    assert_eq!(names_in(folder.path().into()), ["run.jsonl"]);
    let pipe = folder.path().join("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let refusal = ReservedKept::open(&pipe, MIN_SIZE).err().unwrap();
    assert!(format!("{refusal:#}").contains("needs a regular file"));
}

pub(super) fn finding(pid: u32, rule: &str, severity: &str) -> Finding {
    let finding = json!({
        "rule": rule, "severity": severity, "pid": pid, "count": 1, "message": "", "evidence": [],
    });
    serde_json::from_value(finding).unwrap()
}

fn run(recordings: &mut Recordings, pid: u32, calls: u64) {
    recordings.apply(&process(pid, "start", None));
    (1..=calls).for_each(|number| recordings.apply(&call(pid, number)));
}

#[test]
fn only_processes_in_trouble_are_saved_each_with_its_own_calls() {
    let folder = tempfile::tempdir().unwrap();
    let mut recordings = Recordings::open(folder.path(), MIN_SIZE, 1 << 30).unwrap();
    recordings.apply(&start());
    (1..=6).for_each(|pid| run(&mut recordings, pid, 10 * u64::from(pid - 1)));
    assert_eq!(names_in(folder.path().join("running")).len(), 5, "the first made no call");
    recordings.add_finding(&finding(2, "out-of-memory", "error"));
    recordings.add_finding(&finding(3, "stalled-call", "warning"));
    recordings.add_finding(&finding(4, "memory-growth", "warning"));
    for (pid, status) in [(1, 1), (5, 137), (6, 0)] {
        recordings.apply(&process(pid, "exit", Some(status)));
    }
    recordings.tend();
    // A second error within a minute waits, and the death then covers it.
    recordings.add_finding(&finding(2, "call-failed", "error"));
    recordings.tend();
    recordings.apply(&process(2, "exit", Some(1)));
    recordings.finish();

    assert!(names_in(folder.path().join("running")).is_empty());
    let saved = names_in(folder.path().join("saved")).into_iter().map(|name| {
        let (model, _) = read(&folder.path().join("saved").join(&name));
        assert_eq!(model.gap(), None);
        format!(
            "{} {}",
            name.split_once("Z-").unwrap().1.replace(".jsonl.zst", ""),
            calls_of(&model)
        )
    });
    let mut saved = Vec::from_iter(saved);
    saved.sort();
    assert_eq!(saved, ["2-death 10", "2-error 10", "3-stall 20", "5-death 40"]);
}

#[test]
fn the_quota_turns_processes_away_and_deletes_only_the_oldest_saves() {
    let folder = tempfile::tempdir().unwrap();
    let [running, saved] = ["running", "saved"].map(|name| folder.path().join(name));
    [&running, &saved].into_iter().try_for_each(fs::create_dir).unwrap();
    let quota = 8 * MIN_SIZE;
    let old = |year| format!("{year}-01-01T000000.000Z-9-error.jsonl.zst");
    for name in [old(2001), old(2002), "0-mine.jsonl.zst".into()] {
        fs::write(saved.join(name), vec![0; quota as usize / 4 - 1000]).unwrap();
    }
    fs::write(running.join("7.jsonl.zst"), "of a killed serve").unwrap();
    fs::write(running.join(".7.jsonl.zst.draft"), "").unwrap();

    let mut recordings = Recordings::open(folder.path(), MIN_SIZE, quota).unwrap();
    assert_eq!(names_in(saved.clone()).len(), 4);
    let second = Recordings::open(folder.path(), MIN_SIZE, quota).err().unwrap();
    assert!(second.to_string().contains("another gputrace"), "{second}");
    recordings.apply(&start());
    run(&mut recordings, 1, 100);
    run(&mut recordings, 2, 100);
    recordings.apply(&process(1, "exit", Some(1)));
    let said = recordings.finish().join("\n");
    assert!(said.contains("process 2 has no recording: --quota has no room"), "{said}");

    let names = names_in(saved);
    assert_eq!(names[..2], ["0-mine.jsonl.zst".into(), old(2002)]);
    for ending in ["-7-interrupted.jsonl.zst", "-1-death.jsonl.zst"] {
        assert!(names.iter().any(|name| name.ends_with(ending)), "{names:?}");
    }
    assert!(names_in(running).is_empty());
}

#[test]
fn a_process_that_was_turned_away_is_recorded_once_there_is_room() {
    let folder = tempfile::tempdir().unwrap();
    let mut recordings = Recordings::open(folder.path(), MIN_SIZE, 8 * MIN_SIZE).unwrap();
    recordings.apply(&start());
    run(&mut recordings, 1, 1);
    run(&mut recordings, 2, 100);
    recordings.apply(&event(
        json!({"type": "lost", "ts_ns": 9, "from_ns": 8, "count": 7, "class": "memory"}),
    ));
    recordings.add_finding(&finding(2, "stalled-call", "warning"));
    assert_eq!(recordings.tend(), ["process 2 has no recording: --quota has no room for another"]);
    recordings.apply(&process(1, "exit", Some(0)));
    assert_eq!(recordings.tend()[0], "process 2 is recorded from now on");
    recordings.apply(&call(2, 101));
    recordings.apply(&process(2, "exit", Some(1)));
    recordings.finish();

    let saved = folder.path().join("saved");
    let saved_for = |reason: &str| {
        let name = names_in(saved.clone()).into_iter().find(|name| name.contains(reason));
        let (model, times) = read(&saved.join(name.unwrap()));
        assert_eq!(model.gap(), None);
        (times, model.lost["sync"], model.lost["memory"])
    };
    assert_eq!(saved_for("stall"), (vec![], 100, 7));
    assert_eq!(saved_for("death"), (vec![101], 100, 7));
}
