//! Rules about a job that stands still: a call that does not return, or a host that queues nothing.

use super::kernels::{kernel_list, kernel_name};
use super::lazy_loading;
use crate::api::{Class, Function, Meaning};
use crate::diagnose::case::{Subject, brief};
use crate::diagnose::draft::Draft;
use crate::diagnose::rule::{Check, Rule};
use crate::event::{Call, Frame, Severity, WorkKind};
use crate::model::STALLED_NS;
use crate::model::ownership::{self, Owner};
use crate::model::work::activity::{GpuActivity, LongWork};
use crate::model::work::threads::EarlierCall;
use crate::text::{duration, file_name};
use indexmap::IndexMap;
use smol_str::SmolStr;
use std::sync::Arc;
use std::time::Duration;

pub static RULES: &[&Rule] = &[&STALLED_CALL_RULE, &STALLED_HOST_RULE];

/// Starting the driver and compiling code take seconds in a healthy job.
const SETUP_PATIENCE: Duration = Duration::from_secs(30);
const STALLED_HOST_NS: u64 = 5_000_000_000;

const ANY_CAUSE_FIX: &str = "if the work should not take this long, look for a kernel that does \
    not end, or a collective that another rank has not joined";

/// Whether a function waits for the GPU.
#[derive(Clone, Copy, PartialEq)]
enum Waiting {
    Always,
    /// As a free, a load or a launch into a full queue can.
    Sometimes,
    Never,
}

fn waiting(function: Option<&Function>) -> Waiting {
    match function {
        Some(it) if it.meaning.is_sync() || it.meaning == Meaning::CopyToHost => Waiting::Always,
        Some(it) if matches!(it.class, Class::Link | Class::Device | Class::Query) => {
            Waiting::Never
        }
        _ => Waiting::Sometimes,
    }
}

/// Slow loads have a rule of their own, and starting the driver is always slow.
fn is_setup(name: &str) -> bool {
    matches!(Class::of(name), Class::Device | Class::Context | Class::Module | Class::Link)
}

pub static STALLED_CALL_RULE: Rule =
    Rule::warning("stalled-call", &[Check::Process(stalled_calls)]).timed();

fn stalled_calls(subject: Subject) -> Vec<Draft> {
    let mut drafts = stuck_calls(subject);
    drafts.extend(earlier_calls(subject));
    drafts.extend(slow_calls(subject));
    drafts
}

fn stall(name: &str, tid: u32, how: String) -> Draft {
    Draft::new(&STALLED_CALL_RULE, format!("{name} on thread {tid} {how}"))
        .identity(name)
        .patient(if is_setup(name) { SETUP_PATIENCE } else { Duration::ZERO })
}

/// The traced calls that have not returned, by function.
fn stuck_calls(subject: Subject) -> Vec<Draft> {
    let Subject { model, process } = subject;
    // The first call of each, for how long, and how many there are.
    let mut groups: IndexMap<&SmolStr, (&Call, u64, u64)> = IndexMap::new();
    for call in process.stuck_calls() {
        let ns = model.last_moment_ns(process).saturating_sub(call.ts_ns);
        if ns >= STALLED_NS {
            let (_, _, count) = groups.entry(&call.name).or_insert((call, ns, 0));
            *count += 1;
        }
    }
    let draft = |(call, ns, count): (&Call, u64, u64)| {
        let stalled = || {
            let draft =
                stall(&call.name, call.tid, format!("had not returned after {}", duration(ns)));
            explain(draft, subject, waiting(call.interpret().function))
        };
        lazy_loading::deadlock(subject, call, ns)
            .unwrap_or_else(stalled)
            .count(count)
            .stack(call.stack.or_else(|| model.stack_during(process, call)))
            .citing(call)
            .with("seen as", brief(call))
    };
    groups.into_values().map(draft).collect()
}

/// The calls that were running at the attach, by function and by whether they are over.
fn earlier_calls(subject: Subject) -> Vec<Draft> {
    let Subject { model, process } = subject;
    let has_ended_by_itself = process.has_exited() && !process.was_killed();
    let mut groups: IndexMap<(&SmolStr, bool), (&EarlierCall, u64)> = IndexMap::new();
    for call in process.threads.earlier.iter().filter(|call| call.least_ns() >= STALLED_NS) {
        let is_over = call.is_over || has_ended_by_itself;
        let (_, count) = groups.entry((&call.name, is_over)).or_insert((call, 0));
        *count += 1;
    }
    let is_progressing = matches!(model.gpu_activity(process), Some(GpuActivity::Progressing));
    let draft = |((_, is_over), (call, count)): ((&SmolStr, bool), (&EarlierCall, u64))| {
        let verb = if is_over { "took" } else { "had not returned after" };
        let how = format!("{verb} at least {}", duration(call.least_ns()));
        let draft = stall(&call.name, call.tid, how).count(count).stack(call.stack);
        let waiting = waiting(Some(call.function));
        let draft = match is_over {
            true => draft.fix(fix_of_returned(waiting)),
            false => explain(draft, subject, waiting),
        };
        // A job that is far ahead of its GPU waits for seconds, and is in good health.
        let is_harmless = is_over || is_progressing && waiting == Waiting::Always;
        draft
            .severity(if is_harmless { Severity::Note } else { Severity::Warning })
            .with("seen as", "a frame on the thread's stack; the call began before the attach")
    };
    groups.into_iter().map(draft).collect()
}

/// The calls that took seconds, and returned.
fn slow_calls(subject: Subject) -> Vec<Draft> {
    let slow = subject.process.slow_calls.values().filter(|slow| !is_setup(&slow.longest.name));
    let mut slow: Vec<_> = slow.collect();
    slow.sort_by_key(|slow| std::cmp::Reverse(slow.longest.dur_ns));
    let mut drafts = Vec::new();
    for slow in slow {
        let call = &slow.longest;
        let how = format!("took {}", duration(call.dur_ns.unwrap_or(0)));
        let draft = stall(&call.name, call.tid, how)
            .severity(Severity::Note)
            .count(slow.count)
            .stack(call.stack.or_else(|| subject.model.stack_during(subject.process, call)))
            .citing(call)
            .with("seen as", brief(call));
        drafts.push(draft.fix(fix_of_returned(waiting(call.interpret().function))));
    }
    drafts
}

fn fix_of_returned(waiting: Waiting) -> &'static str {
    if waiting == Waiting::Never { HOST_SIDE_FIX } else { ANY_CAUSE_FIX }
}

const HOST_SIDE_FIX: &str = "this call does not wait for the GPU: look for another thread that \
    holds a lock of the driver's, or for a handle that was damaged or already destroyed";

/// Adds what the GPU is doing while a call has not returned, and the fix that follows from it.
fn explain(draft: Draft, subject: Subject, waiting: Waiting) -> Draft {
    let Subject { model, process } = subject;
    if waiting == Waiting::Never {
        return draft.fix(HOST_SIDE_FIX);
    }
    let suspects = || {
        let unfinished = process.syncs.unfinished(&process.kernels, Default::default());
        kernel_list(&unfinished).filter(|_| waiting == Waiting::Always)
    };
    match model.gpu_activity(process) {
        Some(GpuActivity::Running { for_ns, work: Some(work), .. }) => {
            explain_work(draft, subject, work, for_ns)
        }
        Some(GpuActivity::Running { for_ns, is_earlier, .. }) => {
            let origin =
                if is_earlier { "was queued before the attach" } else { "matches no traced call" };
            let state = format!(
                "on one operation for at least {}; it {origin}, so its name is not known",
                duration(for_ns)
            );
            draft
                .with("the GPU has been", state)
                .with_any("launched since the last clean sync", suspects().filter(|_| !is_earlier))
                .fix(ANY_CAUSE_FIX)
        }
        Some(GpuActivity::Idle { for_ns }) => explain_idle(draft, subject, for_ns),
        Some(GpuActivity::Progressing) => draft
            .with("the GPU is", "making progress")
            .with_any("launched since the last clean sync", suspects())
            .fix("the call may be waiting for a long queue of work; see whether it returns"),
        None => draft.with_any("launched since the last clean sync", suspects()).fix(ANY_CAUSE_FIX),
    }
}

fn explain_work(draft: Draft, subject: Subject, work: &LongWork, for_ns: u64) -> Draft {
    let Subject { model, process } = subject;
    let what = match (work.item.kind, &work.item.kernel) {
        (WorkKind::Kernel, Some(symbol)) => {
            format!("the kernel {}", kernel_name(symbol))
        }
        (WorkKind::Kernel, None) => "a kernel whose name is not known".into(),
        (WorkKind::Graph, _) => "the replay of a graph".into(),
        _ => format!("the work of {}", work.item.function.as_deref().unwrap_or("a call")),
    };
    let line = model.stacks.line_of(work.item.stack);
    let launched = line.map_or("not known: trace with --stacks all".into(), |it| it.to_string());
    let behind = kernel_list(&model.queued_behind(process, work));
    draft
        .with("the GPU is running", format!("{what}, for at least {}", duration(for_ns)))
        .with("launched from", launched)
        .with_any("queued behind it", behind)
        .fix(
            "if it should not take this long, look for a loop in it that does not end, or for \
             what it waits for, such as a rank that has not joined a collective",
        )
}

/// No kernel is to blame.
fn explain_idle(draft: Draft, subject: Subject, for_ns: u64) -> Draft {
    let Subject { process, .. } = subject;
    let draft = draft.with("the GPU has been", format!("idle for at least {}", duration(for_ns)));
    if let Some((tid, frame)) = host_function(subject) {
        return draft.with("a host function is running", format!("{frame}, on thread {tid}")).fix(
            "a stream waits for its host functions: see why this one does not return, and that \
             it makes no GPU call",
        );
    }
    let gates = process.activity.gates_since(process.syncs.latest_clean_ns()).map(|gate| {
        let what = match gate.meaning {
            Meaning::QueueHostFunction => "a host function",
            Meaning::WaitValue => "a wait for a value in memory",
            _ => "a wait for an event",
        };
        format!("{what} ({})", gate.function)
    });
    draft.with_any("queued since the last clean sync", gates).fix(
        "no kernel is running: look for a wait on an event or a value that never comes, a host \
         function that does not return, a large copy, or a thread that holds a lock of the driver's",
    )
}

/// The program's own code on a thread that the driver started, outside any call.
fn host_function<'a>(subject: Subject<'a>) -> Option<(u32, &'a Arc<Frame>)> {
    let is_of_driver = |frame: &Arc<Frame>| {
        let stem = frame.library.as_deref().and_then(|path| file_name(path).split('.').next());
        stem.and_then(crate::api::Api::of_file_stem).is_some_and(|api| api.is_driver())
    };
    let threads = &subject.process.threads.latest.as_ref()?.threads;
    threads.iter().filter(|thread| thread.calls.is_empty()).find_map(|thread| {
        let frames = &subject.model.stacks.get(thread.stack)?.frames;
        let driver = frames.iter().rposition(is_of_driver)?;
        let owners: Vec<Owner> = ownership::owners(frames).collect();
        let own = ownership::leading(frames).filter(|own| owners[*own] != Owner::System)?;
        let is_drivers_thread = owners[driver..].iter().all(|owner| *owner == Owner::System);
        is_drivers_thread.then_some((thread.tid, &frames[own]))
    })
}

/// Only a note, since a server that waits for requests looks the same.
pub static STALLED_HOST_RULE: Rule =
    Rule::note("stalled-host", &[Check::Process(stalled_host)]).timed().since(2);

fn stalled_host(subject: Subject) -> Vec<Draft> {
    let Subject { model, process } = subject;
    let is_in_call =
        process.stuck_calls().next().is_some() || process.threads.still_in_calls().next().is_some();
    if is_in_call || process.has_exited() && !process.was_killed() {
        return Vec::new();
    }
    let Some(GpuActivity::Idle { for_ns: for_ns @ STALLED_HOST_NS.. }) =
        model.gpu_activity(process)
    else {
        return Vec::new();
    };
    let Some(place) = model.whereabouts(process) else { return Vec::new() };
    let message = format!(
        "the GPU has had nothing to run for at least {}, while thread {} is in host code",
        duration(for_ns),
        place.tid
    );
    let draft = Draft::new(&STALLED_HOST_RULE, message).stack(place.stack).fix(
        "if the job should be working, see what that line waits for, such as a data loader, a \
         lock or another process",
    );
    vec![draft]
}
