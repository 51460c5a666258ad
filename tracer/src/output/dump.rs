//! A report as `gputrace dump` prints it: what each process is doing, with like ones together.

use super::findings;
use super::report::{Activity, GpuState, LogLine, Process, Report, Snapshot, State, Thread};
use super::sites::{folded, place};
use super::summary::heading;
use crate::event::Frame;
use crate::model::ownership::{self, Owner};
use crate::text::{Safe, bytes, counted, duration, listed, readable, shortened};
use indexmap::IndexMap;
use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};
use std::time::Duration;

const GROUPS: usize = 16;
const STACKS: usize = 8;
const LINES_OF_A_STACK: usize = 40;
const LOG_LINES: usize = 5;

pub struct Dump<'a>(pub &'a Report);

/// Where a thread is: its calls and the program's own frames. Frames inside a library are left out,
/// since they change while a thread spins.
type Position<'a> = (Vec<&'a str>, Vec<&'a Frame>);

/// What the processes of a group have in common.
#[derive(PartialEq, Eq, Hash)]
struct Likeness<'a> {
    state: State,
    activity: Option<Activity>,
    kernel: Option<&'a str>,
    /// Empty for healthy processes, whose threads move.
    positions: BTreeSet<Position<'a>>,
}

impl Display for Dump<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let report = self.0;
        let mut groups: IndexMap<Likeness, Vec<&Process>> = IndexMap::new();
        let mut unseen = Vec::new();
        for process in &report.processes {
            match process.snapshot.as_ref().filter(|_| process.exit_status.is_none()) {
                Some(seen) => groups.entry(likeness(process, seen)).or_default().push(process),
                None => unseen.push(process),
            }
        }
        groups.sort_by_cached_key(|likeness, members| (likeness.state, members.len()));
        write_verdict(f, &groups)?;
        // The odd ones come first. A group that is both large and alarming must not hide them.
        groups.sort_by_cached_key(|it, members| (it.state == State::Healthy, members.len()));
        for members in groups.values().take(GROUPS) {
            write_group(f, members)?;
        }
        if groups.len() > GROUPS {
            writeln!(f, "\nand {} more groups; --json has them all", groups.len() - GROUPS)?;
        }
        for process in unseen {
            let why = match process.exit_status {
                Some(_) => "it ended meanwhile",
                None if process.libraries.is_empty() => "it has no GPU library",
                None => {
                    "its threads could not be read in time, or it loaded its GPU library meanwhile"
                }
            };
            writeln!(f, "\n{}\n  {why}", heading(&[process]))?;
        }
        findings::write_all(f, &report.findings, report.processes.len() > 1)?;
        report.notices.iter().try_for_each(|notice| writeln!(f, "\nnote: {}", Safe(notice)))
    }
}

fn likeness<'a>(process: &Process, seen: &'a Snapshot) -> Likeness<'a> {
    let threads = telling_threads(process.pid, seen).filter(|_| seen.state != State::Healthy);
    Likeness {
        state: seen.state,
        activity: seen.gpu.as_ref().map(|gpu| gpu.activity),
        kernel: seen.gpu.as_ref().and_then(|gpu| gpu.kernel.as_deref()),
        positions: threads.map(position).collect(),
    }
}

fn position(thread: &Thread) -> Position<'_> {
    let calls = thread.calls.iter().map(|call| call.name.as_str()).collect();
    let frames = thread.stack.as_deref().filter(|_| has_own_code(thread)).unwrap_or_default();
    (calls, folded(frames).0)
}

fn has_own_code(thread: &Thread) -> bool {
    ownership::has_own_code(thread.stack.as_deref().unwrap_or_default())
}

/// All but those that drivers and frameworks keep in their pools.
fn telling_threads(pid: u32, seen: &Snapshot) -> impl Iterator<Item = &Thread> {
    seen.threads.iter().filter(move |it| it.tid == pid || !it.calls.is_empty() || has_own_code(it))
}

fn state_name(state: State) -> &'static str {
    match state {
        State::Stopped => "STOPPED",
        State::Stalled => "STALLED",
        State::Failing => "FAILING",
        State::Busy => "busy",
        State::Idle => "idle",
        State::Healthy => "healthy",
    }
}

/// "64 GPU processes: 63 STALLED, 1 idle".
fn write_verdict(f: &mut Formatter, groups: &IndexMap<Likeness, Vec<&Process>>) -> fmt::Result {
    let mut counts: IndexMap<State, u64> = IndexMap::new();
    for (likeness, members) in groups {
        *counts.entry(likeness.state).or_default() += members.len() as u64;
    }
    let states = counts.iter().map(|(state, count)| match counts.len() {
        1 => state_name(*state).to_owned(),
        _ => format!("{count} {}", state_name(*state)),
    });
    match counts.values().sum() {
        0 => writeln!(f, "no running GPU process was seen"),
        all => writeln!(f, "{}: {}", counted(all, "GPU process"), listed(states, usize::MAX)),
    }
}

fn write_group(f: &mut Formatter, members: &[&Process]) -> fmt::Result {
    let process = members[0];
    let Some(seen) = &process.snapshot else { return Ok(()) };
    writeln!(f, "\n{}", heading(members))?;
    writeln!(f, "  {}: {}", state_name(seen.state), gpu_text(seen.gpu.as_ref()))?;
    if members.len() > 1 {
        writeln!(f, "  shown is process {}", process.pid)?;
    }
    let on_device = seen.device_bytes.map_or("not known".into(), bytes);
    let resident = process.rss.as_ref().map_or("not known".into(), |rss| bytes(rss.last_bytes));
    writeln!(f, "  memory: {on_device} on the GPU, {resident} resident")?;
    write_log(f, seen)?;

    let mut alike: IndexMap<Position, Vec<&Thread>> = IndexMap::new();
    for thread in telling_threads(process.pid, seen) {
        alike.entry(position(thread)).or_default().push(thread);
    }
    alike.sort_by_cached_key(|(calls, _), _| calls.is_empty());
    let mut others = seen.threads.len() as u64 + seen.omitted_threads.min(u32::MAX.into());
    for threads in alike.values().take(STACKS) {
        write_threads(f, threads)?;
        others -= threads.len() as u64;
    }
    if others > 0 {
        writeln!(f, "  and {}, which --json has", counted(others, "other thread"))?;
    }
    Ok(())
}

fn gpu_text(gpu: Option<&GpuState>) -> String {
    let Some(gpu) = gpu else { return "whether the GPU is making progress is not known".into() };
    let time = duration(gpu.for_ns.unwrap_or(0));
    match (gpu.activity, &gpu.kernel) {
        (Activity::Progressing, _) => "the GPU is making progress".into(),
        (Activity::Idle, _) => format!("the GPU has had nothing to run for at least {time}"),
        (Activity::Running, None) => {
            format!("the GPU has been on one operation for at least {time}")
        }
        (Activity::Running, Some(symbol)) => {
            let kernel = shortened(&readable(symbol), 80);
            format!("the GPU has been running {} for at least {time}", Safe(&kernel))
        }
    }
}

fn write_log(f: &mut Formatter, seen: &Snapshot) -> fmt::Result {
    let lines = &seen.driver_log;
    if !lines.is_empty() {
        writeln!(
            f,
            "  the driver's log from before the attach, whose errors may have been handled:"
        )?;
    }
    log_lines(lines).try_for_each(|line| writeln!(f, "    {}", Safe(&line)))
}

/// The latest messages. One that was repeated has the age of its last time.
fn log_lines(lines: &[LogLine]) -> impl Iterator<Item = String> {
    let mut messages: IndexMap<&str, (&LogLine, usize)> = IndexMap::new();
    for line in lines.iter().rev() {
        messages.entry(log_message(line)).or_insert((line, 0)).1 += 1;
    }
    messages.into_values().take(LOG_LINES).rev().map(|(latest, count)| {
        let times = if count > 1 { format!(" ({count} times)") } else { String::new() };
        let Some(age_ns) = latest.age_ns else { return format!("{}{times}", latest.text) };
        let age = humantime::format_duration(Duration::from_secs(age_ns / 1_000_000_000));
        format!("at least {age} ago: {}{times}", log_message(latest))
    })
}

/// The line without the driver's prefix, which has the time and the thread.
fn log_message(line: &LogLine) -> &str {
    line.text.split_once("] ").map_or(&line.text, |(_, message)| message)
}

/// The first of `threads` stands for all.
fn write_threads(f: &mut Formatter, threads: &[&Thread]) -> fmt::Result {
    let thread = threads[0];
    let details = listed(thread.name.iter().chain(&thread.state), 2);
    write!(f, "  thread {} ({})", thread.tid, Safe(&details))?;
    if threads.len() > 1 {
        write!(f, " and {} like it", threads.len() - 1)?;
    }
    if !thread.calls.is_empty() {
        let names: Vec<&str> = thread.calls.iter().map(|call| call.name.as_str()).collect();
        write!(f, " in {}", Safe(&names.join(" > ")))?;
    }
    match thread.in_call_ns {
        Some(ns) => writeln!(f, " for at least {}", duration(ns))?,
        None => writeln!(f)?,
    }
    let lines = stack_lines(thread);
    for line in lines.iter().take(LINES_OF_A_STACK) {
        writeln!(f, "    {line}")?;
    }
    match thread.stack {
        None => writeln!(f, "      its stack could not be taken"),
        Some(_) if lines.len() > LINES_OF_A_STACK => {
            writeln!(f, "      and {} more lines", lines.len() - LINES_OF_A_STACK)
        }
        Some(_) if thread.cut => writeln!(f, "      some frames are missing"),
        Some(_) => Ok(()),
    }
}

/// Innermost first, with `>` before the line that says most. A system library's run of native frames
/// is shown by its outermost named one.
fn stack_lines(thread: &Thread) -> Vec<String> {
    let frames = thread.stack.as_deref().unwrap_or_default();
    let leading = ownership::leading(frames).filter(|_| has_own_code(thread));
    let owned: Vec<_> = frames.iter().zip(ownership::owners(frames)).enumerate().collect();
    let runs = owned.chunk_by(|(_, (inner, inner_owner)), (_, (outer, outer_owner))| {
        [*inner_owner, *outer_owner] == [Owner::System; 2] && inner.library == outer.library
    });
    let mut lines = Vec::new();
    for run in runs {
        let named = run.iter().rfind(|(_, (frame, _))| frame.function.is_some());
        let (index, (frame, _)) = named.unwrap_or(&run[0]);
        let mark = if Some(*index) == leading { '>' } else { ' ' };
        let more = match run.len() as u64 - 1 {
            0 => String::new(),
            count => format!(", and {} of {}", counted(count, "frame"), place(frame)),
        };
        lines.push(format!("{mark} {}", Safe(&format!("{frame}{more}"))));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_message_does_not_push_others_out_of_the_log() {
        let line = |seconds: u64, message: &str| LogLine {
            text: format!("[10:00:{:02}.000][7][CUDA][E] {message}", 60 - seconds),
            age_ns: Some(seconds * 1_000_000_000),
        };
        let mut lines = vec![line(30, "out of memory")];
        for seconds in (2..9).rev() {
            lines.extend([line(seconds, "no context"), line(seconds, "returning 201")]);
        }
        let expected = [
            "at least 30s ago: out of memory",
            "at least 2s ago: no context (7 times)",
            "at least 2s ago: returning 201 (7 times)",
        ];
        assert_eq!(Vec::from_iter(log_lines(&lines)), expected);
    }
}
