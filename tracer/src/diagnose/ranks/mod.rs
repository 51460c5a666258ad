//! Rules about collectives, most of which compare the ranks of a communicator.

pub mod failures;
pub mod mismatch;
mod own_counts;
pub mod straggler;

use super::draft::Draft;
use super::{Diagnosed, Doubt, Identity, rule};
use crate::model::collectives::job::{self, Communicator};
use crate::model::collectives::rank::{Frames, Rank};
use crate::model::{Model, Process, ownership};
use crate::text::{duration, listed};

const NAMED_RANKS: usize = 8;
/// A live diagnosis compares all ranks once for each process, so it leaves larger jobs to the end.
const MAX_LIVE_PROCESSES: usize = 128;

/// A draft, with the rank in whose process it is filed.
pub struct Charge<'a> {
    draft: Draft,
    rank: &'a Rank,
    stack: Option<&'a Frames>,
}

/// The findings about these ranks, each with the index of the rank that it is filed under.
pub fn findings_among<'a>(ranks: impl IntoIterator<Item = &'a Rank>) -> Vec<(usize, Diagnosed)> {
    let ranks: Vec<&Rank> = ranks.into_iter().collect();
    let mut communicators = job::communicators(ranks.iter().copied());
    communicators.retain(|it| it.ranks.len() > 1 && !it.is_ambiguous());
    let mut findings = Vec::new();
    for communicator in &communicators {
        for Charge { draft, rank, stack } in rule::ranks_checks().filter_map(|it| it(communicator))
        {
            let Some(index) = ranks.iter().position(|it| std::ptr::eq(*it, rank)) else { continue };
            let id = communicator.id.unwrap_or_default().to_string();
            let diagnosed = Diagnosed {
                identity: Identity(draft.rule.name, draft.severity, id),
                doubt: Doubt::MayPass { patience: draft.patience },
                since: draft.rule.since,
                finding: describe(draft, communicator).finish_for(rank.pid, stack.cloned()),
                failures: Vec::new(),
            };
            findings.push((index, diagnosed));
        }
    }
    findings
}

pub fn in_model(model: &Model) -> Vec<Rank> {
    model.processes().flat_map(|process| model.ranks_of(process)).collect()
}

/// Those that are filed under one process.
pub fn findings_of(model: &Model, process: &Process) -> Vec<Diagnosed> {
    let communicates = |process: &Process| !process.communicators.memberships.is_empty();
    let count = || model.processes().filter(|it| communicates(it)).count();
    if !communicates(process) || count() > MAX_LIVE_PROCESSES {
        return Vec::new();
    }
    let all = findings_among(&in_model(model)).into_iter().map(|(_, diagnosed)| diagnosed);
    all.filter(|diagnosed| diagnosed.finding.pid == process.pid).collect()
}

fn describe(draft: Draft, communicator: &Communicator) -> Draft {
    let id = communicator.id.unwrap_or_default();
    let traced = communicator.ranks.len();
    let extent = match communicator.size() {
        Some(size) if size as usize == traced => format!("{size} ranks"),
        Some(size) => format!("{size} ranks, of which only {traced} were traced"),
        None => format!("{traced} traced ranks"),
    };
    draft.with("communicator", format!("{id}, with {extent}"))
}

/// Such as "rank 3" or "ranks 0, 1, 2".
fn named(ranks: &[&Rank]) -> String {
    let numbers: Option<Vec<u32>> = ranks.iter().map(|rank| rank.membership.rank).collect();
    let (one, many) = if numbers.is_some() { ("rank", "ranks") } else { ("process", "processes") };
    let numbers = numbers.unwrap_or_else(|| ranks.iter().map(|rank| rank.pid).collect());
    format!("{} {}", if ranks.len() == 1 { one } else { many }, listed(numbers, NAMED_RANKS))
}

/// Such as "process 4711 on node7".
fn located(rank: &Rank) -> String {
    let host = rank.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
    format!("process {}{host}", rank.pid)
}

/// Such as "is in host code, at data.py:88 in load".
fn doing(rank: &Rank) -> String {
    let place = at(rank.whereabouts.as_ref());
    match &rank.open_call {
        Some((name, ns)) => format!("has been in {name} for {}{place}", duration(rank.since(*ns))),
        None if place.is_empty() => "is in no GPU call, and no stack of it was taken".into(),
        None => format!("is in host code{place}"),
    }
}

/// ", at" and the user's own line; nothing without a stack.
fn at(frames: Option<&Frames>) -> String {
    let line = frames.and_then(|frames| frames.get(ownership::leading(frames)?));
    line.map(|line| format!(", at {line}")).unwrap_or_default()
}
