//! The communicators of a report as text.

use super::COLUMNS;
use crate::output::report::{Communicator, CommunicatorRank, Report};
use crate::output::table::{Table, time};
use crate::text::{Safe, bytes, clipped, counted, duration, listed};
use std::collections::BTreeMap;
use std::fmt::{self, Formatter};

const SHOWN: usize = 2;

/// Two lines for each of the busiest communicators.
pub fn write_brief(f: &mut Formatter, report: &Report) -> fmt::Result {
    let mut lines = Vec::new();
    for communicator in report.communicators.iter().take(SHOWN) {
        lines.push(heading(communicator));
        let busiest = communicator.ranks.iter().rev().max_by_key(|rank| rank.collectives);
        let busiest = busiest.filter(|rank| !rank.operations.is_empty());
        lines.extend(busiest.map(|rank| format!("  {}: {}", name(rank), operations(rank))));
    }
    if report.communicators.len() > SHOWN {
        let more = (report.communicators.len() - SHOWN) as u64;
        lines.push(format!("and {}", counted(more, "more communicator")));
    }
    lines.extend(failures(report));
    if !lines.is_empty() {
        writeln!(f)?;
    }
    lines.iter().try_for_each(|line| writeln!(f, "{}", clipped(&Safe(line).to_string(), COLUMNS)))
}

pub fn write_full(f: &mut Formatter, report: &Report) -> fmt::Result {
    for communicator in &report.communicators {
        let headings = [">rank", ">pid", "host", ">collectives", ">late by", "calls"];
        let table = Table::all(headings, &communicator.ranks, |rank| {
            [
                rank.rank.map_or("?".into(), |rank| rank.to_string()),
                rank.pid.to_string(),
                rank.host.clone().unwrap_or_default(),
                rank.collectives.to_string(),
                time(rank.late_ns),
                operations(rank),
            ]
        });
        write!(f, "\n{}\n{table}", heading(communicator))?;
    }
    failures(report).map_or(Ok(()), |line| writeln!(f, "\n{}", Safe(&line)))
}

fn heading(communicator: &Communicator) -> String {
    let Communicator { id, api, size, ambiguous, ranks } = communicator;
    let id = id.map_or("of unknown id".into(), |id| id.to_string());
    let mut parts = vec![match size {
        Some(size) if *size as usize == ranks.len() => counted((*size).into(), "rank"),
        Some(size) => format!("{}, {} traced", counted((*size).into(), "rank"), ranks.len()),
        None => counted(ranks.len() as u64, "traced rank"),
    }];
    if *ambiguous {
        parts.push("not compared, since a rank occurs twice".into());
    } else if ranks.iter().any(|rank| !rank.counted_from_start) {
        parts.push("not all calls counted".into());
    }
    let latest = ranks.iter().filter_map(|rank| Some((rank, rank.late_ns?))).max_by_key(|it| it.1);
    if let Some((rank, ns @ 1..)) = latest {
        parts.push(format!("{} comes last, by {}", name(rank), duration(ns)));
    }
    format!("{} communicator {id}: {}", api.name(), parts.join("; "))
}

fn name(rank: &CommunicatorRank) -> String {
    rank.rank.map_or_else(|| format!("process {}", rank.pid), |rank| format!("rank {rank}"))
}

fn operations(rank: &CommunicatorRank) -> String {
    let mut operations: Vec<_> = rank.operations.iter().collect();
    operations.sort_by_key(|it| std::cmp::Reverse(it.bytes));
    let parts = operations.iter().map(|it| {
        let size = it.bytes.map(|all| format!(" of {}", bytes(all))).unwrap_or_default();
        let spent = (it.total_ns > 0).then(|| format!(" ({} in calls)", duration(it.total_ns)));
        format!("{} {}{size}{}", it.count, it.name, spent.unwrap_or_default())
    });
    parts.collect::<Vec<_>>().join(", ")
}

fn failures(report: &Report) -> Option<String> {
    let mut counts: BTreeMap<_, u64> = BTreeMap::new();
    for calls in report.processes.iter().flat_map(|process| &process.collective_calls) {
        for (result, count) in &calls.errors_by_result {
            *counts.entry((&calls.name, result)).or_default() += count;
        }
    }
    let parts =
        counts.iter().map(|((name, result), count)| format!("{count} {name} with {result}"));
    (!counts.is_empty()).then(|| format!("failed: {}", listed(parts, 3)))
}
